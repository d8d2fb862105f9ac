//! RoCEv2 packets: bytes and their meaning.
