//! A link over virtual functions, and over a card that loses doorbells.

use bnxt_sim::Fault;

use super::*;

fn start_on(net: &mut Net, host: usize, mode: Mode, options: &str, vlan: Option<u16>) {
    let address = Cidr::new(underlay(host), 24).unwrap();
    let builder = with_link(
        net.builder_at(host, address, options),
        link(host, mode).peer(underlay(0)),
    );
    let builder = match vlan {
        Some(vlan) => builder.vlan(vlan),
        None => builder,
    };
    net.start(host, builder);
}

#[test]
fn vfs_reach_a_pf_with_or_without_an_imposed_vlan() {
    for (chip, mode) in chips_and_modes() {
        for (options, vlan) in [("function=vf", None), ("function=vf,vlan=7", Some(7))] {
            let mut net = Net::new(chip);
            start_on(&mut net, 0, mode, "", vlan);
            // One names the VLAN, and the other leaves it to its PF.
            start_on(&mut net, 1, mode, options, vlan);
            start_on(&mut net, 2, mode, options, None);
            for vf in [1, 2] {
                carries(&mut net, vf, (0, v4(0)), 20, 3000);
                carries(&mut net, 0, (vf, v6(vf)), 20, 3000);
            }
        }
    }
}

#[test]
fn the_link_returns_on_a_vf_that_was_given_another_mac() {
    for (chip, mode) in chips_and_modes() {
        let mut net = Net::new(chip);
        start_on(&mut net, 0, mode, "", None);
        start_on(&mut net, 1, mode, "function=vf", None);
        carries(&mut net, 1, (0, v4(0)), 3, 8);
        net[1].card.inject(Fault::VfMac([2, 0, 0, 0, 9, 9]));
        assert!(net.run_until(seconds(5), |net| net[1].poll_error.is_some()));
        net[1].reopen().unwrap();
        assert!(reaches(&mut net, 1, 0, seconds(8)) && reaches(&mut net, 0, 1, seconds(8)));
    }
}

#[test]
fn lost_doorbells_are_rung_again_and_firmware_is_told() {
    for (chip, mode) in chips_and_modes() {
        let mut net = star(chip, mode, 1);
        carries(&mut net, 0, (1, v4(1)), 3, 8);
        // Nothing follows the one packet, so only a replay can send it. Then that is lost too.
        for lost in [1, 5] {
            net.run_for(MOMENT);
            net[0].card.take_command_log();
            net[0].card.inject(Fault::DropDoorbells(lost));
            carries(&mut net, 0, (1, v4(1)), 1, 8);
            net.run_for(MOMENT);
            let log = net[0].card.command_log();
            let told = log
                .iter()
                .rfind(|command| command.name == "FUNC_DBR_RECOVERY_COMPLETED");
            assert_eq!(told.map(|command| command.status), Some(0));
        }
        assert_eq!(net[0].card.counters().doorbells_dropped, 6);
    }
}

#[test]
fn a_connection_is_made_though_qp1_loses_doorbells() {
    for chip in CHIPS {
        let mut net = star(chip, Mode::Connected, 1);
        net[1].card.inject(Fault::DropDoorbells(20));
        carries(&mut net, 0, (1, v4(1)), 3, 20_000);
        assert!(open_connections(&net, 1) > 0);
    }
}
