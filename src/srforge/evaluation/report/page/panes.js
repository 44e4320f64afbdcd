// Panes show the layers of one image at one place. What they mean is settled in Python.

const SMALLEST_SPAN = 8;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const labelOf = ({ role, name }) => ({ errors: "errors of ", input: "input " }[role] ?? "") + name;
const keyOf = (layer) => `${layer.role} ${layer.name}`;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

class Panes {
  constructor(set) {
    this.set = set;
    this.root = document.querySelector("#viewer").content.firstElementChild.cloneNode(true);
    this.stage = this.find(".stage canvas");
    this.overview = element("canvas", { className: "overview" });
    this.sides = [...this.root.querySelectorAll(".sides select")];
    this.chosen = [];
    this.divide(0.5);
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
}
