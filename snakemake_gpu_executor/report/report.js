// One canvas, so that ten thousand jobs draw as quickly as ten. Users' text is only ever set as text.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const canvas = document.getElementById("timeline");
const details = document.getElementById("details");
const pen = canvas.getContext("2d");
const PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7b5ea7", "#8c6d31", "#b5bd00"];
const QUEUED = "#cbd2d9", IDLE = "#fde2dd", FAILED = "#c81e1e";
const LEFT = 130, TOP = 22;
const laneHeight = Math.max(Math.min(24, 8000 / data.lanes.length), 0.5);
const barsByLane = data.lanes.map(() => []);
data.bars.forEach((bar) => barsByLane[bar[0]].push(bar));
let view = [0, data.seconds], dragStart = null;

const colour = (rule) => PALETTE[rule] || `hsl(${(rule * 137.5) % 360} 50% 50%)`;
const scale = () => (canvas.clientWidth - LEFT) / (view[1] - view[0]);
const toX = (time) => Math.max(LEFT, LEFT + (time - view[0]) * scale());
const toTime = (x) => view[0] + (x - LEFT) / scale();

function box(fill, from, to, y, height, gap = 0) {
  if (to < view[0] || from > view[1]) return;
  pen.fillStyle = fill;
  pen.fillRect(toX(from), y, Math.max(toX(to) - toX(from) - gap, 0.7), height);
}

function drawAxis() {
  const steps = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400];
  const step = steps.find((seconds) => seconds * scale() > 70) || 604800;
  const [unit, name] = step >= 3600 ? [3600, "h"] : step >= 60 ? [60, "min"] : [1, "s"];
  for (let time = Math.ceil(view[0] / step) * step; time <= view[1]; time += step) {
    pen.fillStyle = "#eef0f2";
    pen.fillRect(toX(time), TOP - 4, 1, canvas.clientHeight);
    pen.fillStyle = "#616e7c";
    pen.fillText(`${time / unit} ${name}`, toX(time), 9);
  }
}

function draw() {
  const ratio = Math.min(window.devicePixelRatio || 1, 2), height = TOP + laneHeight * data.lanes.length;
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * ratio;
  canvas.height = height * ratio;
  pen.scale(ratio, ratio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  drawAxis();
  data.lanes.forEach((lane, index) => {
    const y = TOP + index * laneHeight + 0.1 * laneHeight, inner = 0.8 * laneHeight;
    if (index === 0 || lane.allocation !== data.lanes[index - 1].allocation) {
      pen.fillStyle = "#9aa5b1";
      pen.fillRect(0, TOP + index * laneHeight, canvas.clientWidth, 0.5);
    }
    box(QUEUED, lane.requested, lane.started ?? lane.ended, y + inner / 4, inner / 2);
    if (lane.started !== null && lane.gpu) box(IDLE, lane.started, lane.ended, y, inner);
    for (const [, from, to, top, part, rule, ok] of barsByLane[index]) {
      box(colour(rule), from, to, y + top * inner, part * inner - (part < 1 ? 0.5 : 0), 1);
      if (!ok) box(FAILED, from, to, y + (top + 0.7 * part) * inner, 0.3 * part * inner, 1);
    }
    pen.fillStyle = "#1f2933";
    if (laneHeight >= 11) pen.fillText(lane.name, 0, y + inner / 2, LEFT - 6);
  });
}

function describe(x, y) {
  const place = (y - TOP) / laneHeight, index = Math.floor(place), lane = data.lanes[index], time = toTime(x);
  if (!lane || x < LEFT) return "";
  const depth = Math.min(Math.max((place - index - 0.1) / 0.8, 0), 1), slack = 1 / scale();
  const bar = barsByLane[index].find(
    ([, from, to, top, part]) => from - slack <= time && time <= to + slack && top <= depth && depth <= top + part);
  if (bar) return bar[7];
  if (time < lane.requested || time > lane.ended) return "";
  return `${lane.allocation}\n${lane.started === null || time < lane.started ? "in the queue" : "held, but idle"}`;
}

canvas.onmousemove = (event) => {
  details.textContent = describe(event.offsetX, event.offsetY);
  details.hidden = !details.textContent;
  details.style.left = `${Math.min(event.clientX + 14, window.innerWidth - details.offsetWidth - 20)}px`;
  details.style.top = `${event.clientY + 14}px`;
};
canvas.onmouseleave = () => { details.hidden = true; };
canvas.onmousedown = (event) => { dragStart = event.offsetX; };
canvas.onmouseup = (event) => {
  if (dragStart !== null && Math.abs(event.offsetX - dragStart) > 5) {
    view = [dragStart, event.offsetX].map((x) => toTime(Math.max(x, LEFT))).sort((a, b) => a - b);
    view[1] = Math.max(view[1], view[0] + 1);
    draw();
  }
  dragStart = null;
};
canvas.ondblclick = () => { view = [0, data.seconds]; draw(); };
window.onresize = draw;

const keys = data.rules.map((rule, index) => [rule, colour(index)]);
keys.push(["in the queue", QUEUED], ["GPU held, but idle", IDLE]);
if (data.bars.some((bar) => !bar[6])) keys.push(["failed or interrupted", FAILED]);
for (const [name, fill] of keys) {
  const entry = document.createElement("span"), swatch = document.createElement("i");
  swatch.style.background = fill;
  entry.append(swatch, name);
  document.getElementById("legend").append(entry, " ");
}
draw();
