//! A kernel-bypass poll-mode driver for Broadcom RoCE cards.

#![forbid(unsafe_code)]
