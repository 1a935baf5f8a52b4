//! What the compiler must refuse. Each case is one line away from the first, which compiles.
//!
//! ```
//! use pmd::verbs::{Receives, Region, Request, Sends};
//! use pmd::{Batch, Packet};
//!
//! fn send(sends: &mut Sends<'_>, mut packet: Packet) {
//!     packet[0] = 1;
//!     let _ = sends.post(Request::send(), packet);
//! }
//! fn receive(receives: &mut Receives<'_>, packet: Packet) -> u8 {
//!     let first = packet[0];
//!     let _ = receives.post(0, packet);
//!     first
//! }
//! fn send_ip(core: &mut pmd::Core, batch: &mut Batch) -> u8 {
//!     let first = batch[0][0];
//!     core.send(batch);
//!     first
//! }
//! fn lend(packet: &Packet, _: &Region) -> Vec<u8> {
//!     packet.to_vec()
//! }
//! fn address(host: &pmd::verbs::Host) -> Request<'_> {
//!     Request::send_to(host.address(1, 1))
//! }
//! fn cross_threads(port: pmd::Port) {
//!     std::thread::spawn(move || drop(port));
//! }
//! ```
//!
//! Writing to a packet that has been posted:
//!
//! ```compile_fail,E0382
//! fn send(sends: &mut pmd::verbs::Sends<'_>, mut packet: pmd::Packet) {
//!     let _ = sends.post(pmd::verbs::Request::send(), packet);
//!     packet[0] = 1;
//! }
//! ```
//!
//! Keeping a reference into a packet that the card will fill:
//!
//! ```compile_fail,E0505
//! fn receive(receives: &mut pmd::verbs::Receives<'_>, packet: pmd::Packet) -> u8 {
//!     let first = &packet[0];
//!     let _ = receives.post(0, packet);
//!     *first
//! }
//! ```
//!
//! Keeping one into a batch that is sent:
//!
//! ```compile_fail,E0502
//! fn send_ip(core: &mut pmd::Core, batch: &mut pmd::Batch) -> u8 {
//!     let first = &batch[0][0];
//!     core.send(batch);
//!     *first
//! }
//! ```
//!
//! Borrowing memory that a peer may write:
//!
//! ```compile_fail,E0599
//! fn lend(_: &pmd::Packet, region: &pmd::verbs::Region) -> Vec<u8> {
//!     region.to_vec()
//! }
//! ```
//!
//! Keeping a datagram's request longer than its host:
//!
//! ```compile_fail,E0515
//! fn address(host: pmd::verbs::Host) -> pmd::verbs::Request<'static> {
//!     pmd::verbs::Request::send_to(host.address(1, 1))
//! }
//! ```
//!
//! Taking a packet to another thread:
//!
//! ```compile_fail,E0277
//! fn cross_threads(packet: pmd::Packet) {
//!     std::thread::spawn(move || drop(packet));
//! }
//! ```
//!
//! # The application's own memory
//!
//! ```
//! use pmd::verbs::{Access, OwnedPool, OwnedRegion};
//!
//! fn hand_over(core: &pmd::Core, table: Vec<u8>) -> u8 {
//!     let first = table[0];
//!     let _region = core.register_owned(table, Access::WRITE);
//!     first
//! }
//! fn take_back(region: OwnedRegion<Vec<u8>>) -> u8 {
//!     region.into_inner()[0]
//! }
//! fn share(core: &pmd::Core, file: std::sync::Arc<[u8]>) -> u8 {
//!     let _region = core.register_shared(file.clone(), Access::READ);
//!     file[0]
//! }
//! fn peek(pool: &OwnedPool<Vec<u8>>) -> u8 {
//!     pool.alloc(1).unwrap()[0]
//! }
//! ```
//!
//! Keeping a reference into memory that is handed over:
//!
//! ```compile_fail,E0505
//! fn hand_over(core: &pmd::Core, table: Vec<u8>) -> u8 {
//!     let first = &table[0];
//!     let _region = core.register_owned(table, pmd::verbs::Access::WRITE);
//!     *first
//! }
//! ```
//!
//! Lending it instead, which forgetting the region would outlast:
//!
//! ```compile_fail,E0521
//! fn lend(core: &pmd::Core, table: &mut [u8]) {
//!     let _region = core.register_owned(table, pmd::verbs::Access::WRITE);
//! }
//! ```
//!
//! ```compile_fail,E0521
//! fn lend(core: &pmd::Core, table: &mut [u8]) {
//!     let _pool = core.register_pool(table, 1);
//! }
//! ```
//!
//! ```compile_fail,E0521
//! fn lend(core: &pmd::Core, file: &[u8]) {
//!     let _region = core.register_shared(std::sync::Arc::new(file), pmd::verbs::Access::READ);
//! }
//! ```
//!
//! Handing over memory that others can still read:
//!
//! ```compile_fail,E0277
//! fn hand_over(core: &pmd::Core, file: std::sync::Arc<[u8]>) {
//!     let _region = core.register_owned(file, pmd::verbs::Access::WRITE);
//! }
//! ```
//!
//! Borrowing it before it is taken back:
//!
//! ```compile_fail,E0608
//! fn peek(region: pmd::verbs::OwnedRegion<Vec<u8>>) -> u8 {
//!     region[0]
//! }
//! ```
//!
//! ```compile_fail,E0608
//! fn peek(pool: &pmd::verbs::OwnedPool<Vec<u8>>) -> u8 {
//!     pool[0]
//! }
//! ```
//!
//! Taking it back while a slice names it:
//!
//! ```compile_fail,E0505
//! fn take_back(region: pmd::verbs::OwnedRegion<Vec<u8>>) {
//!     let slice = region.slice(0, 1);
//!     region.into_inner();
//!     drop(slice);
//! }
//! ```
//!
//! Registering a raw range in safe code:
//!
//! ```compile_fail,E0133
//! fn lend(core: &pmd::Core, table: &mut [u8]) {
//!     let _region = core.register_raw(table.as_mut_ptr(), 1, pmd::verbs::Access::WRITE);
//! }
//! ```
//!
//! Using a core that is ready to sleep, or that has a batch open:
//!
//! ```compile_fail,E0499
//! fn poll_asleep(core: &mut pmd::Core) {
//!     let waiting = core.prepare_wait();
//!     let _ = core.poll();
//!     drop(waiting);
//! }
//! ```
//!
//! ```compile_fail,E0499
//! fn poll_within(core: &mut pmd::Core, qp: pmd::verbs::QueuePair) {
//!     let sends = core.sends(qp);
//!     let _ = core.poll();
//!     drop(sends);
//! }
//! ```
//!
//! Taking the application's pool to another thread:
//!
//! ```compile_fail,E0277
//! fn send(pool: pmd::verbs::OwnedPool<Vec<u8>>) {
//!     std::thread::spawn(move || drop(pool));
//! }
//! ```
//!
//! Taking a socket there:
//!
//! ```compile_fail,E0277
//! fn send(socket: pmd::UdpSocket) {
//!     std::thread::spawn(move || drop(socket));
//! }
//! ```
//!
//! Sharing a region between threads, whose copies would race:
//!
//! ```compile_fail,E0277
//! fn share(region: &'static pmd::verbs::Region) {
//!     std::thread::spawn(move || region.size());
//! }
//! ```
