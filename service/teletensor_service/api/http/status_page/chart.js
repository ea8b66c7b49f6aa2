// Memory by tenant over time, as stacked areas. It is drawn at its real size, so its text is readable at any width.

const COLOURS = 7;
const REST_COLOUR = "var(--series-rest)";
const PLOT = { left: 58, top: 8, bottom: 208, height: 230 };

// The tenants that held most get a colour each. It goes by their names, so that it stays when their order changes.
function coloursOf(history) {
  const peaks = Object.entries(history.bytes_in_use).map(([name, values]) => ({ name, peak: Math.max(...values) }));
  const names = peaks.sort((a, b) => b.peak - a.peak).slice(0, COLOURS).map((each) => each.name);
  return new Map(names.sort().map((name, index) => [name, `var(--series-${index})`]));
}

function layersOf(history) {
  const colours = coloursOf(history);
  const held = Object.entries(history.bytes_in_use).filter(([, values]) => values.some(Boolean));
  const rest = held.filter(([name]) => !colours.has(name));
  const named = held.filter(([name]) => colours.has(name));
  const layers = named.map(([name, values]) => ({ name, values, colour: colours.get(name) }));
  if (rest.length) {
    const values = history.times.map((_, index) => sum(rest.map(([, each]) => each[index])));
    layers.push({ name: `${count(rest.length)} more`, values, colour: REST_COLOUR });
  }
  return layers;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function memoryAxis(step, steps, y, width) {
  const label = (value) => (value ? bytes(value).replace(".0", "") : "0");
  return Array.from({ length: steps + 1 }, (_, index) => index * step).flatMap((value) => [
    shape("line", { x1: PLOT.left, x2: width, y1: y(value), y2: y(value) }),
    shape("text", { x: PLOT.left - 8, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
}

// In time before the latest sample, since the browser's clock need not agree with the server's.
function timeAxis(span, x, width) {
  const step = [10, 30, 60, 120, 300].find((seconds) => (seconds / span) * (width - PLOT.left) > 80) ?? span / 2;
  return Array.from({ length: Math.floor(span / step) + 1 }, (_, index) => index * step).map((ago) => {
    const label = ago ? `−${step < 60 ? `${ago} s` : age(ago)}` : "now";
    return shape("text", { x: x(ago), y: PLOT.height - 5, "text-anchor": ago ? "middle" : "end" }, label);
  });
}

function areas(layers, xs, y) {
  const points = (values) => values.map((value, index) => `${xs[index].toFixed(1)},${y(value).toFixed(1)}`);
  let floor = xs.map(() => 0);
  const groups = layers.map(({ values, colour }) => {
    const roof = values.map((value, index) => floor[index] + value);
    const area = shape("polygon", { points: [...points(roof), ...points(floor).reverse()].join(" ") });
    const group = shape("g", {}, area, shape("polyline", { points: points(roof).join(" ") }));
    group.style.color = colour;
    floor = roof;
    return group;
  });
  // The lowest is drawn last, or the edge of an empty layer would cover that of the one below it.
  return groups.reverse();
}

function drawLegend(layers, index) {
  const entry = ({ name, values, colour }) =>
    element("li", "", swatch(colour), nameOf(name), " ", element("span", "muted", bytes(values.at(index))));
  fill("legend", layers.map(entry));
}

// Where the pointer is over the chart, if it is. It outlasts each drawing.
let pointerX = null;

function drawChart(history) {
  const layers = layersOf(history);
  if (!layers.length) {
    fill("chart", [element("p", "empty", "No tenant has held memory lately.")]);
    fill("legend", []);
    return;
  }
  const width = byId("chart").clientWidth;
  const ages = history.times.map((time) => history.times.at(-1) - time);
  const span = Math.max(ages[0], 60);
  const most = Math.max(...ages.map((_, index) => sum(layers.map((layer) => layer.values[index]))));
  const step = 2 ** Math.max(Math.ceil(Math.log2(most / 5)), 0);
  const steps = Math.ceil(most / step);
  const x = (ago) => width - (ago / span) * (width - PLOT.left);
  const y = (value) => PLOT.bottom - (value / (step * steps)) * (PLOT.bottom - PLOT.top);
  const xs = ages.map(x);
  const cursor = shape("line", { class: "cursor", y1: PLOT.top, y2: PLOT.bottom });
  const parts = [...memoryAxis(step, steps, y, width), ...timeAxis(span, x, width), ...areas(layers, xs, y), cursor];
  const attributes = { height: PLOT.height, role: "img", "aria-label": "Memory by tenant over time" };
  fill("chart", [shape("svg", attributes, ...parts)]);

  function point(at) {
    pointerX = at;
    const index = at === null ? -1 : xs.findIndex((each) => each >= at);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, xs[index] ?? -1);
    drawLegend(layers, index);
  }
  byId("chart").onpointermove = (event) => point(event.clientX - byId("chart").getBoundingClientRect().left);
  byId("chart").onpointerleave = () => point(null);
  point(pointerX);
}
