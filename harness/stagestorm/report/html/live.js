// Shows each snapshot that the coordinator streams. The last one redirects to the report.

const board = new Board();
const stream = new EventSource("events");
const written = {};

// The markup comes from the report's own templates, which escape all of a run's text.
function write(id, markup) {
  if (written[id] !== markup) document.getElementById(id).innerHTML = written[id] = markup;
}

stream.onmessage = ({ data }) => {
  const snapshot = JSON.parse(data);
  if (snapshot.over) stream.close();
  if (snapshot.report) return location.replace(snapshot.report);
  document.title = snapshot.title;
  document.getElementById("lost").hidden = true;
  document.getElementById("timeline").hidden = !snapshot.timeline;
  document.getElementById("health").hidden = !snapshot.timeline?.health.length;
  write("status", snapshot.status);
  write("examples", snapshot.examples);
  board.show(snapshot.timeline);
};
stream.onerror = () => (document.getElementById("lost").hidden = false);
