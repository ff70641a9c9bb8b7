const saved = JSON.parse(document.getElementById("data").textContent);
new Board().show(saved.timeline, [saved.against_load]);
