// What the reviewer can do. `store` is the server or the browser, and the page shows only what the store has confirmed.

const POLL_MS = 1000; // while the server refits
const grid = new Grid(byId("cards"));
const filters = new Filters(byId("filters"));
const viewer = new Viewer(byId("viewer"));
const picker = new Picker(byId("picker"), (name) => enqueue(() => decide((item) => labelAs(item, name))));
let page = null;
let turn = Promise.resolve();
let waiting = 0;

/** Run tasks one after another, so that a key that is pressed early still acts on the card that it was meant for. */
function enqueue(task) {
  waiting += 1;
  document.body.ariaBusy = "true";
  turn = turn
    .then(task)
    .catch((error) => {
      viewer.close(); // it would hide the message
      tell(error.message, true);
    })
    .finally(() => {
      waiting -= 1;
      document.body.ariaBusy = String(waiting > 0);
    });
}

function enable(command, isEnabled) {
  for (const button of document.querySelectorAll(`[data-command=${command}]`)) button.disabled = !isEnabled;
}

async function loadPage() {
  page = await store.list(filters.view());
  grid.show(page.items, filters.queue);
  const shown = `${count(page.offset + 1)} to ${count(page.offset + page.items.length)} of ${count(page.total)}`;
  const leftOut = ` This file leaves out ${count(page.left_out ?? 0)} of the queue, which “fastnoisy review” shows.`;
  byId("range").textContent = `${page.items.length ? shown : "No photos here"}.${page.left_out ? leftOut : ""}`;
  enable("previous", page.previous !== null);
  enable("next", page.next !== null);
  await refresh();
}

/** Bring the cards and the counts up to date, with other tabs' and people's decisions too. */
async function refresh() {
  const status = await store.status(grid.items);
  grid.repaint(status.items);
  picker.newClasses = status.new_classes;
  for (const tab of byId("queues").children) tab.lastChild.textContent = count(status.counts[tab.dataset.queue]);
  byId("suspects").textContent = count(status.counts.suspects);
  byId("reviewed").textContent = count(status.reviewed);
  byId("noise-left").textContent = percent(status.noise_left);
  byId("progress").textContent = `${count(status.counts.decided)} decided`;
  enable("undo", status.can_undo);
  byId("estimate").textContent = filters.queue === "random" ? await estimate() : "";
  if (status.warning) tell(status.warning, true);
  else if (status.audit !== AUDIT) tell("There is a newer audit. Reload the page to see it.", true);
  return status;
}

async function estimate() {
  const everything = { queue: "random", state: "any", least: 0, most: 1, cursor: 0, size: 500 };
  return describeEstimate((await store.list(everything)).items);
}

async function openView(view) {
  filters.open(view);
  tell("");
  await loadPage();
}

async function turnPage(cursor) {
  if (cursor === null || viewer.isOpen) return;
  filters.cursor = cursor;
  tell("");
  await loadPage();
  byId("review").scrollIntoView();
}

/** Return the places of the cards to decide on. If none of them can be seen, show one, and return nothing. */
function targets() {
  const selected = viewer.isOpen ? [] : grid.selected();
  const places = selected.length || grid.current === null ? selected : [grid.current];
  if (!places.length) {
    tell("Click a photo first.");
  } else if (!viewer.isOpen && !places.some((place) => grid.isOnScreen(place))) {
    grid.reveal(places[0]);
    tell("Nothing was decided, since the photo was out of sight. Here it is.");
    return [];
  }
  return places;
}

function labelAs(item, label) {
  if (label === null) return null;
  if (label === item.given) return { action: "accept", label };
  return { action: CLASSES.includes(label) ? "relabel" : "new_class", label };
}

function suggestionFor(item) {
  return item.kinds.includes("junk") ? { action: "junk", label: "" } : labelAs(item, item.suggested);
}

/** `choose` returns the action and the label for a sample, or null if it does not apply to it. All is one step. */
async function decide(choose, places = targets(), movesOn = true) {
  if (!places.length) return;
  const chosen = places.map((place) => ({ item: grid.items[place], ...choose(grid.items[place]) }));
  const changes = chosen.filter(({ action }) => action !== undefined);
  if (!changes.length) return tell("That does not apply here.");
  const { conflicts } = await store.decide(changes);
  const passedOver = places.length - changes.length;
  const bulk = places.length > 1 ? `Done for ${photos(changes.length)}.` : "";
  tell(passedOver ? `${bulk} It does not apply to the other ${count(passedOver)}.` : bulk);
  if (conflicts) tell(`Left as they are: ${photos(conflicts)} that another tab or person has just decided on.`, true);
  grid.select(places, false);
  await refresh();
  if (movesOn && !conflicts) grid.moveBeyond(places.at(-1));
  if (viewer.isOpen) await viewer.show(grid.items[grid.current]);
}

async function undo() {
  const { paths } = await store.undo();
  if (!paths.length) return tell("There is nothing to undo.");
  tell(`Undone: your last step, on ${paths.length > 1 ? photos(paths.length) : paths[0]}.`);
  const placeOfFirst = () => grid.items.findIndex(({ path }) => paths.includes(path));
  await (placeOfFirst() < 0 ? loadPage() : refresh());
  grid.moveTo(placeOfFirst() < 0 ? null : placeOfFirst());
  if (viewer.isOpen) await viewer.show(grid.items[grid.current]);
}

async function apply() {
  await store.apply();
  tell("Writing a label version, and auditing again…");
  let status;
  do {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    status = await store.status([]);
  } while (status.is_applying);
  if (status.audit === AUDIT) {
    tell(status.outcome);
    return refresh(); // which tells of a failure
  }
  filters.cursor = 0;
  filters.view();
  sessionStorage.setItem("outcome", status.outcome);
  location.reload();
  await new Promise(() => {}); // keys that were pressed meanwhile were meant for cards that are gone
}

function save() {
  const saved = store.save();
  tell(saved ? `Saved ${count(saved)} decisions. Run: fastnoisy relabel DATA decisions.csv` : "There is nothing to save.");
}

async function start() {
  if (!filters.openFromAddress()) {
    const { counts } = await store.status([]);
    const queue = ["sure", "unsure", "suspects"].find((name) => counts[name]);
    filters.open({ queue: queue ?? "suspects" });
  }
  if (store.apply) {
    tell(sessionStorage.getItem("outcome") ?? "");
    sessionStorage.removeItem("outcome");
  }
  await loadPage();
}

enqueue(start);
