//! QPs on a fake device, a fake clock and a network that the test controls.

#[path = "../corruption/mod.rs"]
mod corruption;
#[path = "../../../../wire/tests/frames/mod.rs"]
mod frames;
mod hostile;
mod model;
mod node;
mod pacing;
mod program;
mod replay;
#[path = "../seeds/mod.rs"]
mod seeds;
mod simulation;
mod timelines;
mod tolerance;
mod world;
