//! Chores that need the checkout.

fn main() {}
