thread_local!(pub(super) static CHECKED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
