// The styles of series, and the formatting of numbers.

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

const DASHED = [6, 3], DOTTED = [2, 2], DASH_DOT = [8, 2, 2, 2];
const LOOKS = {
  offered: { colour: "grey", dash: DASHED },
  goodput: { colour: "green", width: 2 },
  p50: { colour: "blue" },
  p95: { colour: "orange", dash: DASHED },
  p99: { colour: "red", dash: DOTTED },
  aside: { colour: "ink", dash: [1, 3] },
  marks: { colour: "fault", marks: true },
  ok: { colour: "calm", area: "plain" },
  degraded: { colour: "sky", area: "dots" },
  blocked: { colour: "sage", area: "plain" },
  wrong: { colour: "red", area: "cross" },
  error: { colour: "orange", area: "rising" },
  timeout: { colour: "pink", area: "falling" },
  lost: { colour: "ink", area: "plain" },
  unsent: { colour: "grey", area: "level" },
  phase: { colour: "band", area: "plain" },
  fault: { colour: "fault", area: "plain" },
  closed: { colour: "calm", area: "plain" },
  "half open": { colour: "orange", area: "rising" },
  open: { colour: "red", area: "plain" },
};
const IN_TURN = [
  { colour: "blue" },
  { colour: "orange", dash: DASHED },
  { colour: "green", dash: DOTTED },
  { colour: "pink", dash: DASH_DOT },
  { colour: "sky", dash: [12, 3] },
  { colour: "red", dash: [4, 5] },
];
const lookOf = (series, index) => LOOKS[series.look] ?? IN_TURN[index % IN_TURN.length];

// Lines across a tile of side 1, as [x0, y0, x1, y1].
const HATCHES = {
  rising: [[0, 1, 1, 0]],
  falling: [[0, 0, 1, 1]],
  cross: [[0, 1, 1, 0], [0, 0, 1, 1]],
  level: [[0, 0.5, 1, 0.5]],
  dots: [[0.35, 0.5, 0.65, 0.5]],
};

function fillOf(look, context) {
  if (look.area === "plain") return css(look.colour);
  const side = Math.round(7 * devicePixelRatio);
  const tile = Object.assign(document.createElement("canvas"), { width: side, height: side });
  const pen = tile.getContext("2d");
  pen.fillStyle = css(look.colour);
  pen.fillRect(0, 0, side, side);
  pen.strokeStyle = css("page");
  pen.globalAlpha = 0.55;
  pen.lineWidth = devicePixelRatio;
  for (const [x0, y0, x1, y1] of HATCHES[look.area]) {
    pen.moveTo(x0 * side, y0 * side);
    pen.lineTo(x1 * side, y1 * side);
  }
  pen.stroke();
  return context.createPattern(tile, "repeat");
}

function swatch(look) {
  const canvas = element("canvas", "swatch");
  Object.assign(canvas, { width: 24 * devicePixelRatio, height: 12 * devicePixelRatio });
  const pen = canvas.getContext("2d");
  if (look.area) {
    pen.fillStyle = fillOf(look, pen);
    pen.fillRect(0, 0, canvas.width, canvas.height);
    return canvas;
  }
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.strokeStyle = css(look.colour);
  pen.lineWidth = look.marks ? 1 : 2;
  pen.setLineDash(look.dash ?? []);
  if (look.marks) pen.arc(12, 6, 3, 0, 2 * Math.PI);
  else pen.moveTo(0, 6), pen.lineTo(24, 6);
  pen.stroke();
  return canvas;
}

// Children that are strings become text nodes, so no name from a run is ever read as markup.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const figure3 = (value) =>
  value.toLocaleString("en", Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });

const FORMATS = {
  per_s: (value) => `${figure3(value)}/s`,
  ms: (value) => (value >= 1000 ? `${figure3(value / 1000)}s` : `${figure3(value)}ms`),
  bytes: (value) => (value >= 1e9 ? `${figure3(value / 1e9)}GB` : `${figure3(value / 1e6)}MB`),
  percent: (value) => `${figure3(value)}%`,
  count: figure3,
};

function formatTime(seconds, runSeconds) {
  const exact = +seconds.toFixed(2);
  if (runSeconds <= 180) return `${exact}s`;
  const parts = [[Math.floor(exact / 3600), "h"], [Math.floor(exact / 60) % 60, "m"], [+(exact % 60).toFixed(2), "s"]];
  return parts.filter(([amount]) => amount).flat().join("") || "0s";
}
