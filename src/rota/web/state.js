// What all pages share: the address, who is signed in, and the link to the server.
import { useEffect, useState } from "./vendor/hooks.js";

function store(value) {
  const listeners = new Set();
  return {
    get: () => value,
    set(next) {
      if (next === value) return;
      value = next;
      listeners.forEach((listener) => listener(next));
    },
    use() {
      const [seen, see] = useState(value);
      useEffect(() => {
        listeners.add(see);
        see(value);
        return () => listeners.delete(see);
      }, []);
      return seen;
    },
  };
}

export const address = store(location.hash);
export const caller = store(undefined); // null when nobody is signed in
export const lostSince = store(null);
export const warning = store(null); // about the server's disk
export const changes = store(0); // counts this page's own actions, after which everything is read again
export const toast = store(null);
export const question = store(null);

addEventListener("hashchange", () => address.set(location.hash));

export function route(hash = address.get()) {
  const [path, query] = hash.replace(/^#\/?/, "").split(/\?(.*)/);
  const [page, key] = path.split("/");
  return { path, page, key, query: Object.fromEntries(new URLSearchParams(query)) };
}

export function queryOf(values) {
  const given = Object.entries(values).filter(([, value]) => value !== undefined && value !== null && value !== "");
  const pairs = given.flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

// This page's address, with some of its query changed.
export const here = (values) => `#/${route().path}${queryOf({ ...route().query, ...values })}`;

// The same, for typing, which should not fill the browser's history.
export function replaceHere(values) {
  history.replaceState(null, "", here(values));
  address.set(location.hash);
}

export const mayChange = (owner) => caller.get().admin || caller.get().name === owner;
