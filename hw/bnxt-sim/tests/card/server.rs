//! The vfio-user server, with the `vfio_user` crate's client in QEMU's place.

use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::thread;

use bnxt_hsi::hwrm::*;
use bnxt_hsi::regs;
use bnxt_sim::{Card, Server, ViolationKind};
use vfio_bindings::bindings::vfio::VFIO_PCI_CONFIG_REGION_INDEX as CONFIG;
use vfio_user::Client;
use zerocopy::{FromZeros, IntoBytes};

use crate::bench::Bench;

const IOVA: u64 = 0x10_0000;
const PAGE: u64 = 4096;

fn greet(client: &mut Client, reply_at: u64) {
    let header = RequestHeader {
        cmpl_ring: NO_RING.into(),
        target_id: SELF_ID.into(),
        resp_addr: reply_at.into(),
        ..Default::default()
    };
    let request = VerGetRequest {
        header,
        ..Bench::greeting()
    };
    for (offset, word) in (0..).step_by(8).zip(request.as_bytes().chunks(8)) {
        client.region_write(0, offset, word).unwrap();
    }
    client
        .region_write(0, regs::HWRM_TRIGGER as u64, &1u32.to_le_bytes())
        .unwrap();
}

#[test]
fn a_client_s_memory_is_reached_only_where_and_while_it_is_mapped() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("card");
    let card = Card::new(&"chip=p7".parse().unwrap()).unwrap();
    let server = Server::listen(card.clone(), &path).unwrap();
    let serving = thread::spawn(move || server.run(|| ControlFlow::Continue(())));

    let memory = tempfile::tempfile().unwrap();
    memory.set_len(3 * PAGE).unwrap();
    let mut client = Client::new(&path).unwrap();
    client
        .dma_map(0, IOVA, 3 * PAGE, memory.as_raw_fd())
        .unwrap();
    client.region_write(CONFIG, 4, &[6]).unwrap();
    client.dma_unmap(IOVA + PAGE, PAGE).unwrap();
    for page in [0, 2] {
        greet(&mut client, IOVA + page * PAGE);
        let mut reply = VerGetResponse::new_zeroed();
        memory
            .read_exact_at(reply.as_mut_bytes(), page * PAGE)
            .unwrap();
        assert_eq!(
            (reply.chip_num.get(), reply.valid),
            (0x1760, RESPONSE_VALID)
        );
    }
    assert_eq!(card.violations(), []);

    greet(&mut client, IOVA + PAGE);
    client
        .region_write(regs::DOORBELL_BAR.into(), 0, &[0; 4])
        .unwrap();
    client.region_write(0, 1, &[0; 2]).unwrap();
    let kinds: Vec<_> = card
        .violations()
        .iter()
        .map(|violation| violation.kind)
        .collect();
    assert_eq!(
        kinds,
        [
            ViolationKind::Dma,
            ViolationKind::Register,
            ViolationKind::Register
        ]
    );

    client.shutdown().unwrap();
    serving.join().unwrap().unwrap();
    assert!(!path.exists());
}

#[test]
fn a_server_without_a_client_can_be_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let card = Card::new(&Default::default()).unwrap();
    let server = Server::listen(card.clone(), &folder.path().join("card")).unwrap();
    assert!(Server::listen(card, &folder.path().join("card")).is_err());
    server.run(|| ControlFlow::Break(())).unwrap();
}
