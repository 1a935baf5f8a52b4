//! ARP, neighbour discovery, next hop and echo on Ethernet, without I/O.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]
