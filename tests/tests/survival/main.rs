//! Surviving the deaths of processes, other users, floods and shortages. `SOFTVERBS_TEST_FULL=1` gives the full sizes.

mod deaths;
mod floods;
mod links;
mod node;
mod packets;
mod shortages;
mod strangers;
