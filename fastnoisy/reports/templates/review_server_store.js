// The store of `fastnoisy review`. A call returns once the server has written the change to disk.

class ServerStore {
  url(path) {
    const token = new URLSearchParams(location.search).get("token");
    return `${path}?${new URLSearchParams({ token })}`;
  }

  async call(name, body = {}) {
    const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    let response;
    try {
      response = await fetch(this.url(`/api/${name}`), request);
    } catch {
      throw new Error("The server does not answer. Earlier decisions are safe: start it again, and open its new address.");
    }
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  }

  list(view) {
    return this.call("list", view);
  }

  status(items) {
    return this.call("status", { ids: items.map((item) => item.id) });
  }

  decide(changes) {
    const decisions = changes.map(({ item, action, label }) => ({ id: item.id, action, label, seen: item.decision?.time ?? 0 }));
    return this.call("decide", { decisions });
  }

  undo() {
    return this.call("undo");
  }

  neighbours(item) {
    return this.call("neighbours", { id: item.id });
  }

  apply() {
    return this.call("apply");
  }

  image(item, isLarge) {
    return this.url(`/${isLarge ? "images" : "thumbnails"}/${item.id}`);
  }
}
