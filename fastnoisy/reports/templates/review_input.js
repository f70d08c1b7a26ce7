// From keys and clicks to commands.

async function move(columns, rows) {
  grid.step(columns, rows);
  if (viewer.isOpen) await viewer.show(grid.items[grid.current]);
}

function toggle(place) {
  if (place !== null) grid.select([place], !grid.selected().includes(place));
}

const placesUnder = (heading) => placesFrom(Number(heading.first), Number(heading.last));

const COMMANDS = {
  keep: () => decide((item) => labelAs(item, item.label)),
  suggestion: () => decide(suggestionFor),
  other: () => targets().length || picker.dialog.close(),
  junk: () => decide(() => ({ action: "junk", label: "" })),
  drop: () => decide(() => ({ action: "drop", label: "" })),
  withdraw: () => decide((item) => (item.decision ? { action: "", label: "" } : null), targets(), false),
  keepFirst: (heading) => decide(() => ({ action: "drop", label: "" }), placesUnder(heading).slice(1)),
  undo,
  save: () => store.save && save(),
  apply,
  all: () => grid.selectOnly(grid.selected().length ? [] : [...grid.cards.keys()]),
  group: (heading) => {
    grid.selectOnly(placesUnder(heading));
    grid.reveal(Number(heading.first));
  },
  toggle: () => toggle(grid.current),
  enlarge: () => (viewer.isOpen ? viewer.close() : viewer.show(grid.items[grid.current])),
  previous: () => turnPage(page.previous),
  next: () => turnPage(page.next),
  left: () => move(-1, 0),
  right: () => move(1, 0),
  up: () => move(0, -1),
  down: () => move(0, 1),
};

const KEYS = new Map(Object.entries({
  a: "keep", r: "suggestion", l: "other", j: "junk", d: "drop", w: "withdraw", u: "undo", s: "save",
  e: "all", x: "toggle", z: "enlarge", p: "previous", n: "next",
  arrowleft: "left", arrowright: "right", arrowup: "up", arrowdown: "down",
}));

function run(command, details) {
  if (command === "other") picker.open(); // at once, or the first letters of the class would be taken for commands
  enqueue(() => COMMANDS[command](details));
}

function clickCard(place, event) {
  const isCheckbox = event.target.matches("input");
  if (event.shiftKey && grid.current !== null) {
    grid.select(placesFrom(grid.current, place), true);
  } else if (isCheckbox) {
    grid.select([place], event.target.checked);
  } else if (event.ctrlKey || event.metaKey || (grid.selected().length && !event.target.matches(".zoom"))) {
    toggle(place);
  }
  grid.moveTo(place, false);
  if (event.target.matches(".zoom")) return viewer.show(grid.items[place]);
  if (!grid.isOnScreen(place)) grid.reveal(place);
}

document.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault(); // it would press a button over and over
  const isTyping = picker.dialog.open || event.target.closest?.("#filters");
  const command = KEYS.get(event.key?.toLowerCase());
  if (!command || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) run(command);
});

// A clicked button must not keep the focus, or Space would press it again for the next photo.
document.addEventListener("mousedown", (event) => {
  if (picker.dialog.open || !event.target.closest("button, .card")) return;
  event.preventDefault();
  document.activeElement.blur();
});

document.addEventListener("click", (event) => {
  if (event.detail > 1) return; // a double click counts once, since its first half has moved on to the next photo
  const { command, queue, ...details } = event.target.closest("button")?.dataset ?? {};
  const card = event.target.closest("#cards .card");
  if (command) {
    run(command, details);
  } else if (queue) {
    const isTab = event.target.closest("#queues");
    enqueue(async () => {
      await openView({ queue, ...details });
      if (!isTab) byId("review").scrollIntoView();
    });
  } else if (card) {
    enqueue(() => card.isConnected && clickCard(Number(card.dataset.place), event));
  }
});

byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").addEventListener("change", (event) => {
  event.target.blur(); // so that the keys decide again
  enqueue(() => {
    filters.cursor = 0;
    return loadPage();
  });
});

for (const change of ["focus", "storage"]) addEventListener(change, () => enqueue(refresh));
