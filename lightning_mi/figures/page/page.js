"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const slider = byId("epoch");
const hiddenLayers = new Set();
const GREY = "#555555";
const PLAY_MILLISECONDS = 8000;
let track, player;

// plotly reads a subset of HTML in every label, and in some %{templates} and $mathematics$.
const plain = (text) => text.replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const radius = () => track.radii[byId("radius").selectedIndex];
const allSeries = () => track.series.map((series) => ({ ...series, curves: radius()?.curves[series.key] ?? series.curves }));
const seriesOf = (key) => allSeries().find((series) => series.key === key);
const currentView = () => track.views[byId("estimator").selectedIndex];
const moment = () => Number(slider.value);
const once = () => track.epochs.length === 1;
const clockTitle = () => track.clock[0].toUpperCase() + track.clock.slice(1);
const heading = (name, epoch) => `<b>${plain(name)}</b>${once() ? "" : `, ${track.clock} ${epoch}`}`;

function element(tag, text, ...children) {
  const made = document.createElement(tag);
  made.append(text, ...children);
  return made;
}

function fillSelect(select, labels, usual) {
  const before = select.selectedOptions[0]?.textContent ?? usual;
  select.replaceChildren(...labels.map((label) => element("option", label)));
  select.selectedIndex = Math.max(0, labels.indexOf(before));
}

function shownLayers(...series) {
  return track.layers
    .map((layer, place) => ({ ...layer, curves: series.map((one) => one.curves[place]) }))
    .filter((layer) => !hiddenLayers.has(layer.name) && layer.curves.every(Boolean));
}

function reading(series, curve, k) {
  const value = curve.values[k];
  if (value === null) return "";
  const number = (x) => (series.inBits ? x.toFixed(3) : x.toPrecision(4));
  const reach = curve.reach?.[k] == null ? "" : ` ± ${number(curve.reach[k])}`;
  const ending = (series.unit ? ` ${plain(series.unit)}` : "") + (curve.saturated[k] ? " (saturated)" : "");
  return `<br>${plain(series.symbol)} = ${number(value)}${reach}${ending}`;
}

// The range of all layers and epochs, so that the axes hold still while the slider moves.
function fullRange(series, room) {
  let [low, high] = [0, series.ceiling ? series.ceiling[1] : 0];
  for (const curve of series.curves.filter(Boolean)) {
    curve.values.forEach((value, k) => {
      const reach = curve.reach?.[k] ?? 0;
      if (value !== null) [low, high] = [Math.min(low, value - reach), Math.max(high, value + reach)];
    });
  }
  const span = high - low || 1;
  return [low - 0.03 * span, high + room * span];
}

function axis(title, rest) {
  const frame = { showline: true, linecolor: GREY, ticks: "outside", zeroline: false, gridcolor: "#f0f0f0" };
  return { title: { text: plain(title), standoff: 6, font: { size: 12 } }, automargin: true, ...frame, ...rest };
}

function ceiling(series, upright) {
  if (!series.ceiling) return [];
  const [name, value] = series.ceiling;
  const ends = upright
    ? { x0: value, x1: value, yref: "paper", y0: 0, y1: 1 }
    : { y0: value, y1: value, xref: "paper", x0: 0, x1: 1 };
  const label = { text: ` ${name} = ${value.toFixed(2)}`, textposition: upright ? "middle" : "start", yanchor: "bottom" };
  const line = { color: GREY, width: 1, dash: "dash" };
  return [{ type: "line", line, label: { ...label, font: { size: 11, color: GREY } }, ...ends }];
}

function plot(id, traces, layout) {
  const shared = {
    font: { family: "system-ui, sans-serif", size: 12, color: "#222" },
    margin: { l: 68, r: 12, t: 10, b: 40 },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: "white", align: "left" },
    uirevision: `${track.label} ${layout.yaxis.title.text} ${layout.xaxis.title.text}`,
  };
  const config = {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    toImageButtonOptions: { format: "svg", filename: "information-plane" },
  };
  const first = !byId(id).layout;
  Plotly.react(id, traces, { ...shared, ...layout }, config);
  if (Math.abs(byId(id).querySelector(".main-svg").clientWidth - byId(id).clientWidth) > 1) Plotly.Plots.resize(id);
  if (first) byId(id).on("plotly_afterplot", moveCursors);
}

function drawPlane() {
  const view = currentView();
  if (!view.y && once()) return;
  if (!view.y) return drawCurves("plane", seriesOf(view.x));
  const [across, up] = [seriesOf(view.x), seriesOf(view.y)];
  const ranges = [fullRange(across, 0.05), fullRange(up, 0.14)];
  const spans = ranges.map(([low, high]) => high - low);
  const count = moment() + 1;
  const paths = [];
  const heads = [];
  const names = [];
  for (const layer of shownLayers(across, up)) {
    const [x, y] = layer.curves;
    const colours = track.colours.slice(0, count);
    const faces = colours.map((colour, k) => (x.saturated[k] || y.saturated[k] ? "white" : colour));
    const text = colours.map(
      (_, k) => `${heading(layer.name, track.epochs[k])}${reading(across, x, k)}${reading(up, y, k)}`,
    );
    const path = { x: x.values.slice(0, count), y: y.values.slice(0, count), text, hoverinfo: "text" };
    paths.push({ ...path, mode: "lines", line: { color: layer.colour, width: 1 }, name: "path" });
    // Marks that would cover each other are thinned, which keeps the slider quick. Hovering finds every value.
    const kept = [];
    for (let k = 0; k < count; k++) {
      if (path.x[k] === null || path.y[k] === null) continue;
      const last = kept.at(-1);
      const moved = Math.hypot((path.x[k] - path.x[last]) / spans[0], (path.y[k] - path.y[last]) / spans[1]);
      if (!(moved < 0.009) || (faces[k] === "white") !== (faces[last] === "white")) kept.push(k);
    }
    const some = (values) => kept.map((k) => values[k]);
    const marker = { size: 6, color: some(faces), line: { color: some(colours), width: 1 } };
    paths.push({ x: some(path.x), y: some(path.y), mode: "markers", marker, hoverinfo: "skip" });
    const k = count - 1;
    if (path.x[k] === null || path.y[k] === null) continue;
    const bars = (curve) => ({ visible: Boolean(curve.reach), array: [curve.reach?.[k]], color: GREY, thickness: 1 });
    const hollow = faces[k] === "white";
    heads.push({
      x: [path.x[k]],
      y: [path.y[k]],
      text: [text[k]],
      hoverinfo: "text",
      mode: "markers",
      marker: { size: 13, color: hollow ? "white" : layer.colour, line: { width: 2, color: hollow ? layer.colour : "white" } },
      error_x: bars(x),
      error_y: bars(y),
    });
    names.push({ x: path.x[k], y: path.y[k], text: plain(layer.tick), arrowcolor: layer.colour });
  }
  const colorbar = { title: { text: clockTitle() }, thickness: 12, outlinewidth: 0 };
  Object.assign(colorbar, { tickvals: track.ticks.places, ticktext: track.ticks.labels });
  const scale = { x: [null], y: [null], mode: "markers", marker: { color: [0], coloraxis: "coloraxis" } };
  plot("plane", [...paths, ...heads, scale], {
    xaxis: axis(across.label, { range: ranges[0] }),
    yaxis: axis(up.label, { range: ranges[1] }),
    coloraxis: { colorscale: data.epochColours, cmin: 0, cmax: 1, colorbar, showscale: !once() },
    shapes: [...ceiling(across, true), ...ceiling(up, false)],
    annotations: spreadOut(names, ranges),
  });
}

// Each name takes the first spot, above or below its point, that no earlier name has taken.
function spreadOut(names, [across, up]) {
  const [width, height] = [byId("plane").clientWidth - 160, byId("plane").clientHeight - 50];
  const taken = [];
  return names.map((name) => {
    const x = ((name.x - across[0]) / (across[1] - across[0])) * width;
    const y = ((up[1] - name.y) / (up[1] - up[0])) * height;
    const half = 3.6 * name.text.length + 3;
    const centre = Math.max(half, Math.min(x, width - half));
    const free = (gap) =>
      y + gap > 6 && y + gap < height - 6 &&
      taken.every((other) => Math.abs(other.x - centre) > other.half + half || Math.abs(other.y - y - gap) > 16);
    const gap = [-24, 24, -42, 42, 60, 78, 96, 114, 132, 150, 168, 186].find(free) ?? -24;
    taken.push({ x: centre, y: y + gap, half });
    return { ...name, ax: centre - x, ay: gap, arrowhead: 0, arrowwidth: 1, standoff: 6, bgcolor: "#ffffffcc" };
  });
}

function curveTraces(series, curve, name, colour) {
  const x = curve.places ?? track.places;
  const epochs = curve.epochs ?? track.epochs;
  const text = x.map((_, k) => `${heading(name, epochs[k])}${reading(series, curve, k)}`);
  const edge = (sign) => curve.values.map((value, k) => (value === null ? null : value + sign * curve.reach[k]));
  const band = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const sound = curve.values.map((value, k) => (curve.saturated[k] ? null : value));
  const alone = [...x.keys()].filter((k) => sound[k] !== null && sound[k - 1] == null && sound[k + 1] == null);
  // Late measurements crowd on a log axis, where rings would merge into a solid line.
  const slots = new Map([...x.keys()].filter((k) => curve.saturated[k]).map((k) => [Math.floor(36 * x[k]), k]));
  const dots = (some, face) => ({
    x: some.map((k) => x[k]),
    y: some.map((k) => curve.values[k]),
    mode: "markers",
    marker: { color: face, size: 5, line: { color: colour, width: 1 } },
    hoverinfo: "skip",
  });
  return [
    ...(curve.reach ? [{ ...band, y: edge(-1) }, { ...band, y: edge(1), fill: "tonexty", fillcolor: `${colour}30` }] : []),
    { x, y: curve.values, text, hoverinfo: "text", mode: "lines", line: { color: colour, width: 1 }, opacity: 0.4 },
    { x, y: sound, mode: "lines", line: { color: colour, width: 2 }, hoverinfo: "skip" },
    dots(alone, colour),
    dots([...slots.values()], "white"),
  ];
}

function drawCurves(id, series) {
  const traces = series.curves
    ? shownLayers(series).flatMap((layer) => curveTraces(series, layer.curves[0], layer.name, layer.colour))
    : curveTraces(series, track.loss, "Training", "#222222");
  const ticks = { tickvals: track.ticks.places, ticktext: track.ticks.labels, range: [-0.02, 1.02] };
  const yaxis = axis(series.label, series.inBits ? { range: fullRange(series, 0.16) } : { rangemode: "tozero" });
  yaxis.title.text = yaxis.title.text.replace(", ", ",<br>");
  plot(id, traces, {
    xaxis: axis(clockTitle(), ticks),
    yaxis,
    shapes: ceiling(series, false),
  });
}

function drawDepth(id, series) {
  const k = moment();
  const layers = shownLayers(series);
  const x = [...layers.keys()];
  const each = (read) => layers.map((layer) => read(layer.curves[0], layer));
  const y = each((curve) => curve.values[k]);
  const line = { x, mode: "lines", hoverinfo: "skip" };
  const dots = {
    x,
    y,
    name: "depth",
    mode: "markers",
    text: each((curve, layer) => heading(layer.name, track.epochs[k]) + reading(series, curve, k)),
    hoverinfo: "text",
    marker: {
      size: 8,
      color: each((curve, layer) => (curve.saturated[k] ? "white" : layer.colour)),
      line: { width: 1.5, color: each((_, layer) => layer.colour) },
    },
    error_y: { visible: each((curve) => curve.reach).some(Boolean), array: each((curve) => curve.reach?.[k]), color: GREY, thickness: 1 },
  };
  // As many names as fit, the last among them.
  const room = byId(id).clientWidth - 80;
  const named = x.filter((place) => (x.length - 1 - place) % Math.ceil((15 * x.length) / room) === 0);
  const upright = named.some((place) => 8 * layers[place].tick.length * named.length > room);
  const ticks = { tickvals: named, ticktext: named.map((place) => plain(layers[place].tick)), tickangle: upright ? -90 : 0 };
  const traces = [
    { ...line, y, line: { color: GREY, width: 1 }, opacity: 0.4 },
    { ...line, y: each((curve) => (curve.saturated[k] ? null : curve.values[k])), line: { color: GREY, width: 2 } },
    dots,
  ];
  plot(id, traces, {
    xaxis: axis("Layer", { ...ticks, range: [-0.5, x.length - 0.5], showgrid: false }),
    yaxis: axis(series.label, { range: fullRange(series, 0.16) }),
    shapes: ceiling(series, false),
  });
}

function drawDepths() {
  const view = currentView();
  const charts = { depthAcross: seriesOf(view.x), depthUp: seriesOf(view.y), depthThird: extras()[byId("extra").selectedIndex] };
  const longest = Math.max(...track.layers.map((layer) => layer.tick.length));
  byId("depth").style.setProperty("--least-width", `${Math.max(320, 80 + 15 * track.layers.length)}px`);
  byId("depth").style.setProperty("--height", `${260 + 6 * longest}px`);
  byId("depthTitle").textContent = once() ? "By depth" : `By depth, at ${track.clock} ${track.epochs[moment()]}`;
  // All take their places before any is drawn, since a chart's width depends on how many there are.
  for (const [id, series] of Object.entries(charts)) byId(id).hidden = !series?.curves;
  for (const [id, series] of Object.entries(charts)) if (series?.curves) drawDepth(id, series);
}

// The mark of the current epoch lies over a chart, because redrawing the charts would slow the slider.
function moveCursors() {
  for (const chart of document.querySelectorAll("#plane, .curve")) {
    const area = chart.querySelector(".nsewdrag")?.getBoundingClientRect();
    const [low, high] = chart.layout?.xaxis.tickvals ? chart.layout.xaxis.range : [];
    const share = (track.places[moment()] - low) / (high - low);
    const inside = area && share >= 0 && share <= 1;
    const left = inside ? area.left - chart.getBoundingClientRect().left + share * area.width : 0;
    chart.style.setProperty("--cursor-left", `${left}px`);
    chart.style.setProperty("--cursor-height", `${inside ? area.height : 0}px`);
  }
}

function extras() {
  return [...(track.loss && !once() ? [{ label: "Training loss", symbol: "loss" }] : []), ...allSeries()];
}

function showMoment() {
  byId("now").textContent = `${clockTitle()} ${track.epochs[moment()]}`;
  slider.setAttribute("aria-valuetext", byId("now").textContent);
  drawPlane();
  drawDepths();
  moveCursors();
}

function drawAll() {
  const view = currentView();
  byId("across").hidden = byId("up").hidden = !view.y;
  byId("plane").hidden = once() && !view.y;
  if (view.y && !once()) {
    drawCurves("across", seriesOf(view.x));
    drawCurves("up", seriesOf(view.y));
  }
  if (!once()) drawCurves("third", extras()[byId("extra").selectedIndex]);
  const shown = [view.x, view.y, extras()[byId("extra").selectedIndex].key];
  byId("radius").disabled = !shown.some((key) => track.radii[0]?.curves[key]);
  const banded = seriesOf(view.x).curves.some((curve) => curve?.reach);
  byId("key").textContent =
    "Hollow marks are saturated: they show a limit of the estimator, not the layer." +
    (banded ? ` Bands and bars: ${track.band}.` : "") +
    (byId("radius").disabled ? "" : ` ${radius().text}`) +
    (view.y ? "" : " There is no plane, which needs both I(X;T) and I(T;Y).");
  showMoment();
}

function layerSwitch(layer) {
  const box = Object.assign(document.createElement("input"), { type: "checkbox" });
  box.checked = !hiddenLayers.has(layer.name);
  box.style.accentColor = layer.colour;
  box.onchange = () => {
    hiddenLayers[box.checked ? "delete" : "add"](layer.name);
    drawAll();
  };
  const label = element("label", box, ` ${layer.name}`);
  label.title = layer.width ? `width ${layer.width}` : "weights and gradients only";
  return label;
}

function chooseRun() {
  pause();
  const epoch = track && moment() < Number(slider.max) ? track.epochs[moment()] : null;
  track = data.tracks[byId("run").selectedIndex];
  slider.max = track.epochs.length - 1;
  slider.value = track.epochs.includes(epoch) ? track.epochs.indexOf(epoch) : slider.max;
  slider.setAttribute("aria-label", clockTitle());
  byId("player").hidden = byId("curves").hidden = once();
  byId("charts").classList.toggle("once", once());
  byId("facts").textContent = `${track.label} · ${track.facts}`;
  fillSelect(byId("estimator"), track.views.map((view) => view.label));
  fillSelect(byId("radius"), track.radii.map((one) => one.label), "default");
  byId("radiusSwitch").hidden = !track.radii.length;
  fillSelect(byId("extra"), extras().map((series) => series.label));
  byId("layers").replaceChildren("Layers", ...track.layers.map(layerSwitch));
  byId("findings").replaceChildren(
    ...track.findings.map(([heading, sentences]) =>
      element("div", element("h2", heading), ...sentences.map((sentence) => element("p", sentence))),
    ),
  );
  drawAll();
}

function pause() {
  cancelAnimationFrame(player);
  player = undefined;
  byId("play").textContent = "Play";
}

// The clock picks the measurement, so a slow machine skips some and takes no longer.
function play() {
  const last = Number(slider.max);
  const first = moment() === last ? 0 : moment();
  const pace = Math.min(250, PLAY_MILLISECONDS / last);
  const start = performance.now();
  const frame = () => {
    const next = Math.min(last, first + Math.floor((performance.now() - start) / pace));
    if (next !== moment()) {
      slider.value = next;
      showMoment();
    }
    if (next === last) pause();
    else player = requestAnimationFrame(frame);
  };
  byId("play").textContent = "Pause";
  frame();
}

document.title = `Information plane: ${data.runs.join(", ")}`;
byId("notes").replaceChildren(...data.notes.map((note) => element("li", note)));
fillSelect(byId("run"), data.tracks.map((one) => one.label));
byId("run").onchange = chooseRun;
byId("estimator").onchange = byId("radius").onchange = byId("extra").onchange = drawAll;
byId("play").onclick = () => (player === undefined ? play() : pause());
slider.oninput = () => {
  pause();
  showMoment();
};
chooseRun();
