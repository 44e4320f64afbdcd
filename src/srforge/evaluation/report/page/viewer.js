// A viewer is panes that follow their controls, the mouse, fingers and keys.

class Viewer extends Panes {
  pointers = new Map();

  constructor(set) {
    super(set);
    const on = (selector, type, listener) => this.find(selector).addEventListener(type, listener);
    const image = this.find(".image");
    image.append(...set.images.map(({ name }, index) => new Option(name, index)));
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
