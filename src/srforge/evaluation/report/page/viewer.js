// A viewer shows the layers of one image at one place. What they mean is settled in Python.

const SMALLEST_SPAN = 8;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const labelOf = ({ role, name }) => ({ errors: "errors of ", input: "input " }[role] ?? "") + name;
const keyOf = (layer) => `${layer.role} ${layer.name}`;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

class Viewer {
  constructor(set) {
    this.set = set;
    this.root = document.querySelector("#viewer").content.firstElementChild.cloneNode(true);
    this.stage = this.find(".stage canvas");
    this.overview = element("canvas", { className: "overview" });
    this.sides = [...this.root.querySelectorAll(".sides select")];
    this.chosen = [];
    this.pointers = new Map();
    this.divide(0.5);
    this.listen();
    new ResizeObserver(() => this.draw()).observe(this.root);
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  open(index) {
    const image = (this.image = this.set.images[(this.index = index)]);
    const bands = image.sheets.map((sheet) => sheet.band);
    this.find(".image").value = index;
    this.find("h4").textContent = image.name;
    this.find(".previous").disabled = index === 0;
    this.find(".next").disabled = index === this.set.images.length - 1;
    this.find(".band").replaceChildren(...bands.map((band, at) => new Option(band, at)));
    this.find(".band").parentNode.hidden = !bands[0];
    this.show(Math.max(bands.indexOf(this.sheet?.band), 0));
    this.reset();
    this.root.dispatchEvent(new CustomEvent("opened"));
  }

  show(band) {
    const sheet = (this.sheet = this.image.sheets[band]);
    const loaded = (src) => element("img", { src, onload: () => this.draw() });
    this.find(".band").value = band;
    this.layers = new Map(sheet.layers.map((l) => [keyOf(l), { ...l, picture: loaded(l.url) }]));
    this.whole = loaded(sheet.overview);
    this.tiles = new Map();
    this.fillTiles();

    const role = sheet.opensOnErrors ? "errors" : "method";
    const [method, rival] = this.set.contenders.map((name) => keyOf({ role, name }));
    const input = sheet.opensOnErrors && this.inputs().at(-1);
    const first = this.layers.keys().next().value;
    this.sides.forEach((select, side) => {
      const options = [...this.layers].map(([key, layer]) => new Option(labelOf(layer), key));
      select.replaceChildren(...options);
      const wishes = [this.chosen[side], ...(side ? [method] : [rival, input]), first];
      select.value = wishes.find((key) => this.layers.has(key));
    });

    const swatch = (label, style, className = "") =>
      element("span", {}, element("i", { style, className }), label);
    const swatches = sheet.legend.map(([colours, label]) =>
      colours.length > 1
        ? swatch(label, `background: linear-gradient(90deg, ${colours})`, "ramp")
        : swatch(label, `background: ${colours}`),
    );
    if (sheet.hatched) swatches.push(swatch(sheet.hatched, "", "hatched"));
    this.find(".legend").replaceChildren(...swatches);
    if (!this.layers.has("target target")) this.find(".reset").textContent = "Reset";
    this.find(".aligned").hidden = !sheet.aligned;
    const [, , width, height] = sheet.window;
    this.find(".partial").hidden = width === sheet.size[0] && height === sheet.size[1];
    this.find(".partial b").textContent = `${width}×${height}`;
  }

  inputs() {
    return this.sheet.layers.filter(({ role }) => role === "input").map(keyOf);
  }

  fillTiles() {
    const figure = (canvas, ...caption) =>
      element("figure", {}, canvas, element("figcaption", {}, ...caption));
    const tile = (key, scores) => {
      if (!this.layers.has(key)) return "";
      const canvas = element("canvas", { className: "pane" });
      this.tiles.set(canvas, key);
      const label = element("b", {}, labelOf(this.layers.get(key)));
      return scores ? figure(canvas, label, element("span", {}, scores)) : figure(canvas, label);
    };
    const whole = figure(this.overview, `whole image, ${this.sheet.size.join("×")}`);
    const columns = [
      [tile("target target", this.set.metrics), whole],
      ...this.set.ranking.map((name, rank) => [
        tile(`method ${name}`, this.sheet.scores[rank]),
        tile(`errors ${name}`),
      ]),
    ];
    const inputs = this.inputs().map((key) => tile(key));
    if (inputs.length && inputs.length <= 2) columns.push(inputs.splice(0));
    const across = Math.ceil(columns.length / Math.ceil(columns.length / 5));
    this.root.style.setProperty("--across", Math.max(across, 3));
    this.root.style.setProperty("--beside", `${clamp(across, 3, 4)}fr`);
    this.find(".tiles").replaceChildren(...columns.map((pair) => element("div", {}, ...pair)));
    this.find(".inputs").hidden = !inputs.length;
    this.find(".inputs div").replaceChildren(...inputs);
  }

  // The place is a square: its centre and its side, in the target's pixels.
  move(x, y, span = this.span) {
    const [left, top, width, height] = this.sheet.window;
    const longest = Math.max(width, height);
    this.span = clamp(span, Math.min(SMALLEST_SPAN, longest), longest);
    const within = (at, start, length) => {
      const margin = Math.min(this.span, length) / 2;
      return clamp(at, start + margin, start + length - margin);
    };
    this.x = within(x, left, width);
    this.y = within(y, top, height);
    const box = this.box();
    const size = box[2] === box[3] ? box[2] : `${box[2]}x${box[3]}`;
    const band = this.image.sheets.length > 1 ? `,${this.sheet.band}` : "";
    const crop = `${this.set.prefix}${this.image.name}:${box[0]},${box[1]},${size}${band}`;
    const quoted = /^[\w./:,+=-]+$/.test(crop) ? crop : `'${crop.replaceAll("'", "'\\''")}'`;
    this.find(".crop").textContent = `--crop${crop.startsWith("-") ? "=" : " "}${quoted}`;
    this.draw();
  }

  box() {
    const [left, top, ...extent] = this.sheet.window;
    const [width, height] = extent.map((length) => Math.min(Math.round(this.span), length));
    const x = clamp(Math.round(this.x - width / 2), left, left + extent[0] - width);
    const y = clamp(Math.round(this.y - height / 2), top, top + extent[1] - height);
    return [x, y, width, height];
  }

  reset() {
    const [x, y, side] = this.sheet.crop;
    this.move(x + side / 2, y + side / 2, side);
  }

  // The point that lies `across` and `down` from the centre, in sides, stays where it is.
  zoom(factor, across = 0, down = 0) {
    const { x, y, span } = this;
    this.move(x, y, span / factor);
    this.move(x + across * (span - this.span), y + down * (span - this.span));
  }

  divide(at) {
    this.at = clamp(at, 0, 1);
    this.root.style.setProperty("--at", `${100 * this.at}%`);
    this.find(".divider").setAttribute("aria-valuenow", Math.round(100 * this.at));
    this.sides[0].classList.toggle("gone", this.at < 0.01);
    this.sides[1].classList.toggle("gone", this.at > 0.99);
    this.draw();
  }

  choose(side, key) {
    this.sides[side].value = this.chosen[side] = key;
    this.divide(this.sides[side].classList.contains("gone") ? 0.5 : this.at);
  }

  draw() {
    if (!this.span) return;
    const [left, right] = this.sides.map((select) => select.value);
    this.paint(this.stage, [left, 0, this.at], [right, this.at, 1]);
    for (const [canvas, key] of this.tiles) this.paint(canvas, [key, 0, 1]);

    const [context, side] = this.blank(this.overview);
    const { size, window } = this.sheet;
    const scale = side / Math.max(...size);
    const [x, y] = size.map((length) => (side - scale * length) / 2);
    const placed = (box) => [x + scale * box[0], y + scale * box[1], scale * box[2], scale * box[3]];
    if (this.whole.naturalWidth) context.drawImage(this.whole, ...placed([0, 0, ...size]));
    context.rect(...placed([0, 0, ...size]));
    context.rect(...placed(window));
    context.fillStyle = "#0009";
    context.fill("evenodd");
    const line = Math.max(2, side / 90);
    const [boxX, boxY, width, height] = placed(this.box());
    for (const [strokeStyle, lineWidth] of [["#000", 2 * line], ["#ffd60a", line]]) {
      Object.assign(context, { strokeStyle, lineWidth });
      context.strokeRect(boxX + line / 2, boxY + line / 2, width - line, height - line);
    }
  }

  blank(canvas) {
    // A viewer that is only printed has no size on the screen.
    const side = Math.round((canvas.clientWidth || 480) * devicePixelRatio);
    canvas.width = canvas.height = side;
    return [canvas.getContext("2d"), side];
  }

  paint(canvas, ...parts) {
    const [context, side] = this.blank(canvas);
    const zoom = side / this.span;
    const [left, top] = [this.x - this.span / 2, this.y - this.span / 2];
    const [x, y, width, height] = this.sheet.window;
    const inside = [zoom * (x - left), zoom * (y - top), zoom * width, zoom * height];
    // The hatching behind the canvas shows only through the picture's own holes.
    context.fillStyle = "#2b313b";
    context.fillRect(0, 0, side, side);
    context.clearRect(...inside);
    context.rect(...inside);
    context.clip();
    for (const [key, from, to] of parts) {
      const { picture, place } = this.layers.get(key);
      if (!picture.naturalWidth) continue;
      context.save();
      context.beginPath();
      const start = Math.round(from * side);
      context.rect(start, 0, Math.round(to * side) - start, side);
      context.clip();
      context.imageSmoothingEnabled = zoom * place[2] < picture.naturalWidth;
      context.imageSmoothingQuality = "high";
      context.setTransform(zoom, 0, 0, zoom, -zoom * left, -zoom * top);
      context.drawImage(picture, ...place);
      context.restore();
    }
  }

  listen() {
    const on = (selector, type, listener) => this.find(selector).addEventListener(type, listener);
    const image = this.find(".image");
    image.append(...this.set.images.map(({ name }, index) => new Option(name, index)));
    on(".image", "change", () => this.open(Number(image.value)));
    on(".previous", "click", () => this.open(this.index - 1));
    on(".next", "click", () => this.open(this.index + 1));
    on(".in", "click", () => this.zoom(1.5));
    on(".out", "click", () => this.zoom(1 / 1.5));
    on(".fit", "click", () => this.zoom(0));
    on(".reset", "click", () => this.reset());
    on(".band", "change", ({ target }) => {
      const before = this.sheet.size[0];
      this.show(Number(target.value));
      const scale = this.sheet.size[0] / before;
      this.move(this.x * scale, this.y * scale, this.span * scale);
    });
    this.sides.forEach((select, side) => {
      select.addEventListener("change", () => this.choose(side, select.value));
    });
    on(".divider", "keydown", (event) => {
      const step = { ArrowLeft: -0.05, ArrowRight: 0.05, Home: -1, End: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      this.divide(this.at + step);
    });
    on(".stage canvas", "keydown", (event) => this.press(event));
    on(".panes", "pointerdown", (event) => this.grab(event));
    on(".panes", "pointermove", (event) => this.drag(event));
    on(".panes", "pointerup", (event) => this.release(event));
    on(".panes", "pointercancel", (event) => this.pointers.delete(event.pointerId));
    this.root.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  press(event) {
    const step = (across, down) => () =>
      this.move(this.x + (across * this.span) / 8, this.y + (down * this.span) / 8);
    const action = {
      ArrowLeft: step(-1, 0),
      ArrowRight: step(1, 0),
      ArrowUp: step(0, -1),
      ArrowDown: step(0, 1),
      "+": () => this.zoom(1.5),
      "=": () => this.zoom(1.5),
      "-": () => this.zoom(1 / 1.5),
      0: () => this.reset(),
      f: () => this.zoom(0),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  // Where a pointer is, in sides from the centre of a canvas.
  placeOf({ clientX, clientY }, canvas) {
    const { x, y, width } = canvas.getBoundingClientRect();
    return [(clientX - x) / width - 0.5, (clientY - y) / width - 0.5];
  }

  wheel(event) {
    // Until a picture is clicked, the wheel scrolls the page.
    const wanted = event.ctrlKey || document.activeElement === this.stage;
    if (!wanted || !event.target.matches(".pane, .divider")) return;
    event.preventDefault();
    const turn = clamp(event.deltaY * (event.deltaMode ? 30 : 1), -30, 30);
    const canvas = this.tiles.has(event.target) ? event.target : this.stage;
    this.zoom(Math.exp(-turn / 120), ...this.placeOf(event, canvas));
  }

  grab(event) {
    const { target, pointerId, clientX, clientY } = event;
    if (event.button || !target.matches("canvas, .divider")) return;
    target.setPointerCapture(pointerId);
    this.pointers.set(pointerId, { clientX, clientY, travelled: 0 });
    if (target.matches(".divider")) return;
    event.preventDefault();
    this.stage.focus({ preventScroll: true, focusVisible: false });
    if (target === this.overview && event.pointerType === "mouse") this.drag(event);
  }

  drag(event) {
    const { target, clientX, clientY } = event;
    const last = this.pointers.get(event.pointerId);
    if (!last) return;
    const other = [...this.pointers.values()].find((pointer) => pointer !== last);
    if (target === this.overview) {
      const [width, height] = this.sheet.size;
      const [across, down] = this.placeOf(event, target).map((at) => at * Math.max(width, height));
      this.move(width / 2 + across, height / 2 + down);
    } else if (target.matches(".divider") && !other) {
      this.divide(this.placeOf(event, this.stage)[0] + 0.5);
    } else {
      const canvas = this.tiles.has(target) ? target : this.stage;
      const [from, to] = [last, event].map((pointer) => this.placeOf(pointer, canvas));
      const share = this.span / this.pointers.size;
      this.move(this.x + (from[0] - to[0]) * share, this.y + (from[1] - to[1]) * share);
      if (other) {
        const [x, y] = this.placeOf(other, canvas);
        const apart = (place) => Math.hypot(place[0] - x, place[1] - y) || 1e-3;
        this.zoom(apart(to) / apart(from), (to[0] + x) / 2, (to[1] + y) / 2);
        other.travelled = Infinity;
      }
    }
    last.travelled += Math.hypot(clientX - last.clientX, clientY - last.clientY);
    Object.assign(last, { clientX, clientY });
  }

  release(event) {
    if (event.target === this.overview) this.drag(event);
    const clicked = this.pointers.get(event.pointerId)?.travelled < 4;
    this.pointers.delete(event.pointerId);
    const key = this.tiles.get(event.target);
    if (clicked && key) this.choose(event.shiftKey ? 0 : 1, key);
  }
}

// Puts a viewer in a set's section, with a button for each image that it holds.
function showSet(section, set) {
  const viewer = new Viewer(set);
  const rows = section.querySelectorAll(".images tbody tr");
  const buttons = [];
  const button = (index, ...children) => {
    const onclick = () => {
      viewer.open(index);
      viewer.root.scrollIntoView({ block: "nearest" });
      viewer.stage.focus({ preventScroll: true });
    };
    buttons.push([index, element("button", { onclick }, ...children)]);
    return buttons.at(-1)[1];
  };
  const printed = new Map();
  set.images.forEach((image, index) => {
    rows[image.row].cells[0].replaceChildren(button(index, image.name));
    if (!image.featured) return;
    const picture = element("img", { src: image.sheets[0].overview, alt: "" });
    const strip = section.querySelector(`.strip .${image.featured.toLowerCase()}`);
    const before = image.featured === "Best" ? strip.firstChild : strip.lastChild;
    const name = element("span", { title: image.name }, element("bdi", {}, image.name));
    before.after(button(index, picture, name));
    strip.hidden = false;
    printed.set(index, new Viewer(set));
    printed.get(index).open(index);
    section.querySelector(".printed").append(printed.get(index).root);
  });
  viewer.root.addEventListener("opened", () => {
    for (const [index, each] of buttons) each.ariaCurrent = index === viewer.index;
    for (const [index, each] of printed) each.root.hidden = index === viewer.index;
  });
  section.querySelector(".strip").after(viewer.root);
  viewer.open(0);
}

const sets = JSON.parse(document.querySelector("#pictures").textContent);
document.querySelectorAll("section.set").forEach((section, index) => {
  if (sets[index].images.length) showSet(section, sets[index]);
});
