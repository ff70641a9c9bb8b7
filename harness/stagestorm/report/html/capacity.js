const saved = JSON.parse(document.getElementById("data").textContent);
const againstLoad = KINDS.against_load;

KINDS.against_load = (chart) => ({
  ...againstLoad(chart),
  height: 240,
  yAxis: valueAxis(FORMATS[chart.unit], logAxis(8)),
  draw: (plot) => paint(plot, (pen, box) => {
    const [held, broke] = saved.edge;
    if (held == null) return;
    pen.fillStyle = css("shade");
    box(held, broke ?? held, plot.bbox.top, plot.bbox.height, 3);
  }),
});
new Board().show(null, saved.charts);
