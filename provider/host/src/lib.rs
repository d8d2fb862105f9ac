//! What a kernel would share between the processes that use softverbs.
