//! The connection manager, driven with a simulated clock.

mod simulation;
mod timelines;
mod world;
