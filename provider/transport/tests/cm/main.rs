//! The connection manager, driven with a simulated clock.

#[path = "../corruption/mod.rs"]
mod corruption;
#[path = "../seeds/mod.rs"]
mod seeds;
mod simulation;
mod timelines;
mod world;
