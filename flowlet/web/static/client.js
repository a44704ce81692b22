// The JSON API. Its paths are relative to the page, which is what lets the app be mounted anywhere.

const TOKEN = `flowlet token ${location.pathname}`;
const PATIENCE_MS = 5000;

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

// The status with which a worker's job has ended, if its last answer said that the worker is about to exit.
export let exit = null;

export const get = (path) => call(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });

async function call(path, options) {
  const headers = { "Content-Type": "application/json", "Flowlet-Page": "1" };
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.ok) {
    exit = response.headers.get("Flowlet-Exit");
    return response.json();
  }
  // An answer that is not ours, such as a proxy's, counts as no answer.
  const { error } = await response.json().catch(() => ({}));
  throw error ? new Refused(response.status, error) : new Error(`HTTP ${response.status}`);
}
