//! The engine, driven by hand through its commands, rings and doorbells.

mod commands;
mod completions;
mod marking;
mod node;
mod queue_pair;
mod requests;
mod traffic;
mod verbs;
