//! The heap that loading takes at its peak, and that the engine then keeps, for each value.
//!
//! This is a program of its own, so that the counting allocator slows no timed benchmark.

use culvert_benches::{KINDS, Shape, compile, is_selected};

fn main() {
    println!("Bytes of heap for each value, kept and at the peak of loading.");
    println!("{:44}{:>16}{:>16}", "", "10,000", "100,000");
    for kind in &KINDS {
        for shape in Shape::ALL
            .into_iter()
            .filter(|shape| kind.is_headline || *shape == Shape::Rules)
        {
            let name = format!("memory/{}/{}", kind.name, shape.name());
            if !is_selected(&name) {
                continue;
            }
            let figures = [10_000, 100_000].map(|count| {
                let yaml = kind.policies(shape, count);
                let mut engine = None;
                let heap = allocation_counter::measure(|| engine = Some(compile(&yaml)));
                format!(
                    "{:9} {:6}",
                    heap.bytes_current / i64::from(count),
                    heap.bytes_max / u64::from(count)
                )
            });
            println!("{name:44}{}", figures.concat());
        }
    }
}
