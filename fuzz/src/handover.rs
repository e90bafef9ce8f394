//! What a predecessor sends: the state of a unit, and a tunnel's secrets.

use std::time::Instant;

use culvert_codec::VERSION;
use culvert_proto::buffer::Buffer;
use culvert_proto::tls::{Records, SavedRecords};
use culvert_proxy::recode_unit;

/// What is accepted can be handed on, and a process further on reads the same.
pub fn check(input: &[u8]) {
    if let Ok(written) = recode_unit(input, VERSION) {
        assert_eq!(recode_unit(&written, VERSION).as_ref(), Ok(&written));
    }
    if let Ok(saved) = culvert_codec::decode::<SavedRecords>(input, Instant::now()) {
        let (mut records, mut wire) = (Records::restore(saved).unwrap(), Buffer::new());
        records.seal(b"data", &mut wire).unwrap();
        let _ = records.open(wire.filled(), &mut Buffer::new());
    }
}
