Object.assign(LOOKS, { A: { colour: "blue", width: 1.25 }, B: { colour: "red", width: 1.25, dash: DASHED } });
const timeline = JSON.parse(document.getElementById("data").textContent);
if (timeline) new Board().show(timeline);
