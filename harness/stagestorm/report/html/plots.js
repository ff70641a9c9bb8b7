// uPlot's options and data for each kind of chart, and the contents of its tooltip.

const FONT_PX = 11;
const GUTTER_PX = 62;
const THINNEST_SHARE = 3;
const TIME_STEPS = [0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];
const BREAKER_STATES = ["closed", "half open", "open"];

function axis(options) {
  return {
    stroke: css("quiet"),
    font: `${FONT_PX}px system-ui, sans-serif`,
    grid: { stroke: css("rule"), width: 1 },
    ticks: { show: false },
    gap: 4,
    ...options,
  };
}

const valueAxis = (format, options) =>
  axis({ size: GUTTER_PX, space: 26, values: (_, ticks) => ticks.map((t) => (t == null ? "" : format(t))), ...options });

const timeAxis = (board, options) =>
  axis({
    size: 20,
    space: 64,
    incrs: TIME_STEPS,
    values: (_, ticks) => ticks.map((tick) => formatTime(tick, board.timeline.end_s)),
    ...options,
  });

// The finest round ticks that are not too many.
function logAxis(most) {
  const splits = (_, __, low, high) => {
    const powers = [];
    for (let p = Math.floor(Math.log10(low)); p <= Math.log10(high) + 1e-9; p++) powers.push(10 ** p);
    const inside = (ticks) => ticks.filter((tick) => tick >= low * 0.999 && tick <= high * 1.001);
    for (const steps of [[1, 1.5, 2, 3, 5, 7], [1, 2, 5]]) {
      const fine = inside(powers.flatMap((power) => steps.map((step) => step * power)));
      if (fine.length <= most) return fine;
    }
    const coarse = inside(powers);
    return coarse.filter((_, index) => index % Math.ceil(coarse.length / most) === 0);
  };
  return { splits, filter: (_, ticks) => ticks };
}

const LOG = { distr: 3, range: (_, low, high) => (low > 0 ? [low / 1.6, high * 1.6] : [1, 10]) };
const FROM_ZERO = { range: (_, __, high) => [0, high > 0 ? high * 1.1 : 1] };
const aboveZero = (values) => values.map((value) => (value == null ? null : Math.max(value, 0.01)));
const middles = (edges) => edges.slice(1).map((edge, index) => (edge + edges[index]) / 2);

// A value with a gap on each side has no line, so it needs a point.
function loneValues(plot, series) {
  const values = plot.data[series];
  const lone = [...values.keys()].filter((i) => values[i] != null && values[i - 1] == null && values[i + 1] == null);
  return lone.length ? lone : null;
}

function line(series, index) {
  const { colour, dash = [], width = 1.5 } = lookOf(series, index);
  return {
    stroke: css(colour),
    width,
    dash: dash.map((length) => length * devicePixelRatio),
    points: { show: false, filter: loneValues, size: 4, fill: css(colour) },
  };
}

const valuesAt = (chart, index, format = FORMATS[chart.unit]) =>
  chart.series.flatMap((series, position) =>
    series.values[index] == null ? [] : [[lookOf(series, position), series.name, format(series.values[index])]]);

// Calls `draw(pen, box, x)`. `box` fills a stretch of time, however short, and `x` places a time.
function paint(plot, draw) {
  const { ctx: pen, bbox } = plot;
  const x = (seconds) => Math.round(plot.valToPos(seconds, "x", true));
  pen.save();
  pen.beginPath();
  pen.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  pen.clip();
  pen.font = `${FONT_PX * devicePixelRatio}px system-ui, sans-serif`;
  pen.textAlign = "left";
  pen.textBaseline = "middle";
  const box = (from, to, top, height, least = 1) =>
    pen.fillRect(x(from), top, Math.max(x(to) - x(from), least * devicePixelRatio), height);
  draw(pen, box, x);
  pen.restore();
}

// Writes as much of the text as fits between two positions, or nothing if that is too little.
function label(plot, text, left, right, y, colour) {
  const { ctx: pen, bbox } = plot;
  const pad = 4 * devicePixelRatio;
  const from = Math.max(left, bbox.left) + pad;
  const room = Math.min(right, bbox.left + bbox.width) - from;
  let shown = text;
  for (let length = Math.min(text.length, 120); pen.measureText(shown).width > room; length--) {
    if (length < 4) return;
    shown = `${text.slice(0, length - 1)}…`;
  }
  pen.fillStyle = css(colour);
  pen.fillText(shown, from, y);
}

// The faults as columns of pixels, so that thousands of intervals shade no darker than one.
function shadeFaults(plot, faults) {
  paint(plot, (pen, _, x) => {
    const { left, top, width, height } = plot.bbox;
    const shaded = new Uint8Array(Math.ceil(width) + 1);
    for (const [from, to] of faults.flatMap((fault) => fault.spans)) {
      const start = x(from) - left, end = Math.max(x(to) - left, start + devicePixelRatio);
      if (end > 0) shaded.fill(1, Math.max(start, 0), end);
    }
    shaded[shaded.length - 1] = 0;
    pen.fillStyle = css("shade");
    for (let start = shaded.indexOf(1), end; start >= 0; start = shaded.indexOf(1, end)) {
      end = shaded.indexOf(0, start);
      pen.fillRect(left + start, top, end - start, height);
    }
  });
}

const spanAt = (lane, from, to) => lane.spans.filter((span) => span[0] < to && span[1] >= from);
const blank = (board) => ({
  data: [middles(board.timeline.edges_s), board.timeline.edges_s.slice(1).map(() => null)],
  series: [{}],
  y: { range: [0, 1] },
  yAxis: valueAxis(() => "", { grid: { show: false } }),
});

const KINDS = {
  lines: (chart, board) => ({
    height: 128,
    data: [middles(board.timeline.edges_s), ...chart.series.map((series) => series.values)],
    series: chart.series.map(line),
    y: FROM_ZERO,
    yAxis: valueAxis(FORMATS[chart.unit]),
    tip: (index) => valuesAt(chart, index),
  }),

  log(chart, board) {
    const lines = KINDS.lines(chart, board);
    const [times, ...values] = lines.data;
    const yAxis = valueAxis(FORMATS[chart.unit], logAxis(6));
    return { ...lines, height: 148, data: [times, ...values.map(aboveZero)], y: LOG, yAxis };
  },

  shares(chart, board) {
    const edges = board.timeline.edges_s;
    const total = (index) => chart.series.reduce((sum, series) => sum + series.values[index], 0);
    const draw = (plot) => paint(plot, (pen, box) => {
      const fills = chart.series.map((series, index) => fillOf(lookOf(series, index), pen));
      const stacks = edges.slice(1).map((_, index) => {
        const shares = chart.series.map(({ values }) => values[index] && Math.max((100 * values[index]) / total(index), THINNEST_SHARE));
        const whole = shares.reduce((sum, share) => sum + share);
        let top = plot.bbox.top;
        return shares.map((share) => share && [Math.round(top), Math.round((top += (plot.bbox.height * share) / whole))]);
      });
      // Worse outcomes are drawn later, so that they win a pixel that two bins share.
      fills.forEach((fill, layer) => {
        pen.fillStyle = fill;
        stacks.forEach(({ [layer]: part }, index) => part && box(edges[index], edges[index + 1], part[0], part[1] - part[0]));
      });
    });
    return {
      ...blank(board),
      height: 118,
      y: { range: [0, 100] },
      yAxis: valueAxis(FORMATS.percent, { splits: [0, 50, 100] }),
      draw,
      keys: chart.series.map((series, index) => [lookOf(series, index), series.name]),
      tip: (index) => valuesAt(chart, index, (n) => n && `${figure3(n)} (${FORMATS.percent((100 * n) / total(index))})`).filter((row) => row[2]),
    };
  },

  lanes(chart, board) {
    const edges = board.timeline.edges_s;
    const draw = (plot) => paint(plot, (pen, box) => {
      const each = plot.bbox.height / chart.lanes.length;
      const fills = BREAKER_STATES.map((state) => fillOf(LOOKS[state], pen));
      for (const lane of chart.lanes) {
        const top = plot.bbox.top + lane.row * each;
        label(plot, lane.name, 0, Infinity, top + each * 0.28, "ink");
        const spans = [[0, edges.at(-1), 0], ...lane.spans].sort((a, b) => a[2] - b[2]);
        for (const [from, to, state] of spans) {
          pen.fillStyle = fills[state];
          box(from, to, top + each * (state ? 0.52 : 0.66), each * (state ? 0.44 : 0.16));
        }
      }
    });
    const tip = (index) => chart.lanes.map((lane) => {
      const state = BREAKER_STATES[Math.max(0, ...spanAt(lane, edges[index], edges[index + 1]).map((span) => span[2]))];
      return [LOOKS[state], lane.name, state];
    });
    const keys = BREAKER_STATES.map((state) => [LOOKS[state], state]);
    return { ...blank(board), height: 28 + 28 * chart.lanes.length, draw, tip, keys };
  },

  // The phases, and under them the faults by name.
  strip(_, board) {
    const { phases, faults } = board.timeline;
    const rows = 1 + Math.max(0, ...faults.map((fault) => fault.row + 1));
    const draw = (plot) => paint(plot, (pen, box, x) => {
      const px = devicePixelRatio, top = plot.bbox.top;
      for (const { name, about, spans: [[from, to]] } of phases) {
        pen.fillStyle = css("band");
        pen.fillRect(x(from), top, Math.max(x(to) - x(from) - 2 * px, px), 18 * px);
        const full = about && about !== name ? `${name} (${about})` : name;
        const fits = pen.measureText(full).width + 8 * px < x(to) - x(from);
        label(plot, fits ? full : name, x(from), x(to) - 2 * px, top + 9.5 * px, "ink");
      }
      faults.forEach(({ name, row, spans }, index) => {
        const y = top + (20 + 22 * row) * px;
        pen.fillStyle = css("fault");
        for (const [from, to] of spans) box(from, to, y + 15 * px, 5 * px, spans.length > 1 ? 1 : 4);
        const next = faults.find((other, later) => later > index && other.row === row);
        if (x(spans.at(-1)[1]) >= plot.bbox.left)
          label(plot, name, x(spans[0][0]) - 4 * px, next ? x(next.spans[0][0]) - 4 * px : Infinity, y + 8 * px, "fault");
      });
    });
    const names = { side: 3, size: GUTTER_PX, splits: [1 - 9 / (22 * rows), 1 - 30 / (22 * rows)].slice(0, rows) };
    const yAxis = axis({ ...names, grid: { show: false }, values: ["phases", "faults"].slice(0, rows), filter: (_, ticks) => ticks });
    return { ...blank(board), yAxis, height: 8 + 22 * rows, draw, tip: () => [], bare: true };
  },

  against_load(chart) {
    const series = chart.series.map((one, index) => {
      const look = lookOf(one, index), stroke = css(look.colour);
      if (look.marks) return { stroke, paths: () => null, points: { show: true, size: 7, width: 1, fill: "transparent" } };
      return { ...line(one, index), spanGaps: true, points: { show: true, size: 6, fill: stroke } };
    });
    return {
      height: 280,
      data: [chart.x, ...chart.series.map((one) => aboveZero(one.values))],
      series,
      x: { ...LOG, time: false, range: () => [chart.x[0] / 1.5, chart.x.at(-1) * 1.5] },
      xAxis: valueAxis(FORMATS.per_s, { ...logAxis(innerWidth / 80), size: 22, label: "offered load", labelSize: 16, labelFont: axis().font }),
      y: LOG,
      yAxis: valueAxis(FORMATS.ms, logAxis(9)),
      tip: (index) => valuesAt(chart, index),
    };
  },
};
