// What the drawings need of the page: their width, and the theme's colours.
import { useEffect, useLayoutEffect, useRef, useState } from "./vendor/hooks.js";

const DARK = matchMedia("(prefers-color-scheme: dark)");

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export function useFrame() {
  const [frame, [width, setWidth], [dark, setDark]] = [useRef(), useState(0), useState(DARK.matches)];
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => setWidth(Math.floor(entry.contentRect.width)));
    observer.observe(frame.current);
    return () => observer.disconnect();
  }, []);
  useEffect(() => {
    const follow = () => setDark(DARK.matches);
    DARK.addEventListener("change", follow);
    return () => DARK.removeEventListener("change", follow);
  }, []);
  return { frame, width, dark };
}
