// The page's charts, which share one zoom, one cursor and one tooltip.

const MAX_FAULTS_IN_A_TIP = 6;

class Board {
  timeline = null;
  #others = [];
  #plots = [];
  #zoom = null;
  #off = new Set();
  #pointer = null;
  #stale = false;
  #tip = document.body.appendChild(Object.assign(element("div", "tip"), { hidden: true }));

  constructor() {
    const main = document.querySelector("main");
    let width = main.clientWidth;
    new ResizeObserver(() => width !== (width = main.clientWidth) && requestAnimationFrame(() => this.#draw())).observe(main);
    for (const query of ["(prefers-color-scheme: dark)", "print"]) matchMedia(query).onchange = () => this.#draw();
    for (const type of ["pointermove", "pointerdown", "pointerup"]) addEventListener(type, (event) => this.#point(event));
    addEventListener("scroll", () => this.#point(null), { passive: true });
    document.documentElement.addEventListener("mouseleave", () => this.#point(null));
  }

  // `others` are charts off the time axis. Each goes in the element whose id is its key.
  show(timeline, others = []) {
    if (!timeline) this.#zoom = null;
    this.timeline = timeline;
    this.#others = others;
    // A redraw would drop a selection that the user is dragging.
    this.#stale = Boolean(this.#pointer?.buttons);
    if (!this.#stale) this.#draw();
  }

  #draw() {
    const old = this.#plots, { timeline } = this;
    this.#plots = [];
    const strip = { key: "strip", kind: "strip", title: "Phases and faults" };
    this.#fill("charts", timeline ? [strip, ...timeline.charts] : []);
    this.#fill("health-charts", timeline?.health ?? []);
    for (const chart of this.#others) this.#fill(chart.key, [chart]);
    for (const { plot } of old) plot.destroy();
    queueMicrotask(() => this.#showTip());
  }

  #fill(id, charts) {
    const holder = document.getElementById(id), width = holder.clientWidth;
    holder.replaceChildren(...charts.map((chart) => this.#figure(chart, width)));
  }

  #figure(chart, width) {
    const figure = element("figure", chart.kind);
    figure.dataset.chart = chart.key;
    const caption = element("figcaption", "", element("span", "quiet", chart.about));
    if (chart.kind !== "against_load") caption.prepend(element("strong", "", chart.title));
    if (chart.kind !== "strip") figure.append(caption);
    if (chart.kind !== "strip" && !chart.series.length && !chart.lanes.length) return figure;

    const drawing = KINDS[chart.kind](chart, this);
    const holder = figure.appendChild(element("div", "plot"));
    Object.assign(holder, { role: "img", ariaLabel: chart.title });
    holder.style.height = `${drawing.height}px`;
    const plot = new uPlot(this.#options(chart, drawing, width), drawing.data, holder);
    if (!drawing.x) plot.over.addEventListener("dblclick", () => this.#setZoom(null));
    this.#plots.push({ plot, drawing, chart });
    const keys = drawing.keys?.map(([look, name]) => element("span", "", swatch(look), name));
    caption.append(element("span", "legend", ...(keys ?? chart.series?.map((_, index) => this.#switch(chart, index, plot)) ?? [])));
    return figure;
  }

  #options(chart, drawing, width) {
    const cursor = { y: false, points: { show: false }, drag: { x: !drawing.x, setScale: false }, bind: { dblclick: () => null } };
    const shown = (index) => !this.#off.has(`${chart.key} ${chart.series?.[index]?.name}`);
    const selected = (plot) => {
      const { left, width } = plot.select;
      if (width > 4) this.#setZoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
      plot.setSelect({ width: 0, height: 0 }, false);
    };
    const shade = (plot) => drawing.x || drawing.bare || shadeFaults(plot, this.timeline.faults);
    return {
      width,
      height: drawing.height,
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: drawing.x ? cursor : { ...cursor, sync: { key: "time" } },
      scales: { x: drawing.x ?? { time: false, range: () => this.#zoom ?? [0, this.timeline.end_s] }, y: drawing.y },
      axes: [drawing.xAxis ?? timeAxis(this, { show: !drawing.bare }), drawing.yAxis],
      series: [{}, ...drawing.series.map((series, index) => ({ ...series, show: shown(index) }))],
      hooks: { draw: [drawing.draw, shade].filter(Boolean), setSelect: [selected] },
    };
  }

  #switch(chart, index, plot) {
    const series = chart.series[index], key = `${chart.key} ${series.name}`;
    const button = element("button", "", swatch(lookOf(series, index)), series.name);
    button.ariaPressed = !this.#off.has(key);
    button.onclick = () => {
      const show = this.#off.delete(key) || !this.#off.add(key);
      button.ariaPressed = show;
      plot.setSeries(index + 1, { show });
    };
    return button;
  }

  #setZoom(zoom) {
    // Zoom in to two bins at most, as there is no finer detail.
    const [middle, half] = zoom ? [(zoom[0] + zoom[1]) / 2, (zoom[1] - zoom[0]) / 2] : [];
    const reach = Math.max(half, this.timeline.edges_s[1] ?? 0);
    this.#zoom = zoom && [Math.max(0, middle - reach), middle + reach];
    const [min, max] = this.#zoom ?? [0, this.timeline.end_s];
    for (const { plot, drawing } of this.#plots) if (!drawing.x) plot.setScale("x", { min, max });
  }

  #point(event) {
    this.#pointer = event;
    if (this.#stale && !event?.buttons) setTimeout(() => this.show(this.timeline, this.#others));
    this.#showTip();
  }

  #showTip() {
    const tip = this.#tip, { clientX: x, clientY: y } = this.#pointer ?? {};
    const under = this.#pointer && document.elementFromPoint(x, y);
    const found = this.#plots.find(({ plot }) => plot.over.contains(under));
    const rows = found && this.#tipRows(found, x - found.plot.over.getBoundingClientRect().left);
    tip.hidden = !rows;
    if (!rows) return;
    tip.replaceChildren(...rows.map(([look, name, value]) =>
      element("div", "", element("span", "", look ? swatch(look) : "", name), element("b", "", value))));
    tip.style.left = "0";
    const { offsetWidth: width, offsetHeight: height } = tip;
    tip.style.left = `${x + width + 32 < innerWidth ? x + 16 : Math.max(0, x - width - 16)}px`;
    tip.style.top = `${Math.max(0, Math.min(y + 12, innerHeight - height - 4))}px`;
  }

  #tipRows({ plot, drawing, chart }, left) {
    if (drawing.x) {
      const index = plot.posToIdx(left);
      return [[null, "offered", FORMATS.per_s(chart.x[index])], ...drawing.tip(index)];
    }
    const { edges_s: edges, phases, faults, end_s, warmup_s } = this.timeline;
    const at = plot.posToVal(left, "x"), index = edges.findIndex((edge) => edge > at) - 1;
    if (index < 0) return null;
    const [from, to] = edges.slice(index);
    const phase = phases.find((lane) => spanAt(lane, at, at).length)?.name ?? "";
    const active = faults.filter((lane) => spanAt(lane, from, to).length);
    const more = active.length - MAX_FAULTS_IN_A_TIP;
    return [
      [null, `${formatTime(from, end_s)} to ${formatTime(to, end_s)}`, at < warmup_s ? `${phase} (not judged)` : phase],
      ...active.slice(0, MAX_FAULTS_IN_A_TIP).map((lane) => [LOOKS.fault, lane.about ? `${lane.name}: ${lane.about}` : lane.name, ""]),
      ...(more > 0 ? [[LOOKS.fault, `and ${more} more`, ""]] : []),
      ...drawing.tip(index),
    ];
  }
}
