// The scripts of the features in nbprof/ui/features/. Each is an object with a `name` and any of:
//
//   tabs                           chart tabs, as described in tabs.js
//   overlay(store, kind, figure)   the figure of any tab, with more drawn on it
//   facts(store, node)             [label, value] pairs for a row's details
//   section(store, node)           an element for a row's details, or nothing
//   marks(store, node)             elements to follow a row's name, or nothing
//   strip(store)                   an element to stand above the tree, made once
//   onFinding(store, finding)      awaited when a finding is clicked, before its row is selected
//
// What the user chooses in a feature goes in `store.choose(name, value)`, which redraws these.
// `store.choose("tab", { kind })` opens a chart.

import { forecastFeature } from "./forecast.js";
import { pipelineFeature } from "./pipeline.js";
import { rooflineFeature } from "./roofline.js";
import { linesFeature } from "./source.js";
import { stepsFeature } from "./steps.js";

const FEATURES = [stepsFeature, forecastFeature, linesFeature, rooflineFeature, pipelineFeature];

/** Those of the features that this profile has. */
export const featuresOf = (data) => FEATURES.filter(({ name }) => data.features[name] != null);
