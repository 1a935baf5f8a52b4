//! What a probe counts. The names appear in JSON and in metrics, so they never change.

/// Declares an enum whose variants index an array, each with a stable name and a description.
macro_rules! catalogue {
    ($(#[$meta:meta])* $type:ident { $($variant:ident $name:literal $help:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $type {
            $(#[doc = $help] $variant,)*
        }

        impl $type {
            /// Every variant, in the order of its index.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that scripts see.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// One sentence for the operator.
            pub const fn help(self) -> &'static str {
                match self { $(Self::$variant => $help,)* }
            }

            /// The variant called `name`.
            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|variant| variant.name() == name)
            }
        }
    };
}

catalogue! {
    /// A count that only grows.
    Counter {
        TxPackets "tx_packets" "Packets and messages posted for sending.",
        TxBytes "tx_bytes" "Payload bytes posted for sending.",
        RxPackets "rx_packets" "Packets and messages received.",
        RxBytes "rx_bytes" "Payload bytes received.",
        ConnectionsOpened "connections_opened" "RC connections established.",
        ConnectionsClosed "connections_closed" "RC connections closed, for any reason.",
        ConnectionsFailed "connections_failed" "Attempts to connect that were rejected or timed out.",
        LinkChanges "link_changes" "Times that the Ethernet link went down or came up.",
        DeviceFailures "device_failures" "Fatal errors, resets and removals of the device.",
    }
}

catalogue! {
    /// A level that goes up and down. It returns to zero when its probe is dropped.
    Gauge {
        BuffersTotal "total" "Buffers in the pools.",
        BuffersFree "free" "Buffers that nobody holds.",
        BuffersPosted "posted" "Buffers that the device holds.",
    }
}

catalogue! {
    /// Why a packet was dropped.
    DropReason {
        Malformed "malformed" "A header was cut short or made no sense.",
        UnsupportedProtocol "unsupported_protocol" "The EtherType was not IPv4, IPv6 or ARP.",
        BadChecksum "bad_checksum" "An IP, ICMP or UDP checksum was wrong.",
        NotAllowed "not_allowed" "The sender is outside --peer and --allow.",
        UnknownPeer "unknown_peer" "The sender is allowed, but had not been discovered yet.",
        NotForUs "not_for_us" "The destination is not an address or port of this host.",
        NoRoute "no_route" "The destination is outside the link's subnets and every --route.",
        NoPeers "no_peers" "A broadcast or multicast had no known peer to go to.",
        Unresolved "unresolved" "The neighbour or its underlay address did not answer.",
        PendingFull "pending_full" "Too many packets waited for a neighbour, path or connection.",
        Expired "expired" "With --tun, it waited 1 s for a neighbour, path or connection.",
        TableFull "table_full" "The table of neighbours, peers or connections was full.",
        ConnectFailed "connect_failed" "The connection that it waited for was refused or timed out.",
        TooBig "too_big" "It exceeded the path's MTU and could not be fragmented.",
        SendQueueFull "send_queue_full" "The send queue was full.",
        NoBuffer "no_buffer" "The pool had no free buffer.",
        ReceiveDiscarded "receive_discarded" "The card dropped it on arrival: this host reads too slowly, or its QP was gone.",
        SendFailed "send_failed" "Its send completed with an error.",
        ReceiveFailed "receive_failed" "Its receive completed with an error.",
        Flushed "flushed" "Its QP was closed or failed before it was sent.",
        BadCompletion "bad_completion" "The device wrote a completion that matches no work request.",
        LinkDown "link_down" "The link or the device was down.",
        BadMad "bad_mad" "A management datagram was malformed.",
        Tun "tun" "The TUN interface did not take it: it was down or gone.",
        TunQueueFull "tun_queue_full" "The TUN interface's queue was full: programs sent faster than pmd read.",
        SocketFull "socket_full" "The queue of the application's UDP socket was full.",
        Reassembly "reassembly" "A UDP datagram's fragments did not all arrive within 1 s, did not fit together, or found no buffer.",
    }
}
