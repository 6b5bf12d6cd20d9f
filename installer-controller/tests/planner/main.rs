//! The planner that ships, on a virtual clock: single rules, and a seeded simulation of bad days.
#![allow(clippy::unwrap_used, clippy::panic)]

mod controller;
mod node;
mod rules;
mod simulation;
mod world;
