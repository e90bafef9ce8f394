use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::h2::Violation;

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

fn decode(decoder: &mut Decoder, block: &[u8]) -> Result<Fields, Violation> {
    let mut fields = Vec::new();
    decoder.decode(block, 1 << 16, |name, value| {
        fields.push((name.to_vec(), value.to_vec()))
    })?;
    Ok(fields)
}

#[test]
fn the_static_table_matches_another_decoder() {
    let block: Vec<u8> = (1..=61).map(|index| 0x80 | index).collect();
    let expected = loona_hpack::Decoder::new().decode(&block).unwrap();
    assert_eq!(decode(&mut Decoder::new(), &block).unwrap(), expected);
}

#[test]
fn follows_another_encoder_through_evictions() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let (mut encoder, mut decoder) = (loona_hpack::Encoder::new(), Decoder::new());
    for _ in 0..500 {
        let mut field = || {
            let name = format!("x-{}", rng.random_range(0..60));
            (name.into_bytes(), vec![b'v'; rng.random_range(0..4) * 90])
        };
        let fields: Fields = (0..5).map(|_| field()).collect();
        let block = encoder.encode(fields.iter().map(|(name, value)| (&name[..], &value[..])));
        assert_eq!(decode(&mut decoder, &block).unwrap(), fields);
        assert!(decoder.allocated() <= 2 * table::DEFAULT_SIZE);
    }
}

#[test]
fn another_decoder_reads_every_length_that_we_write() {
    for len in [0, 1, 126, 127, 128, 254, 255, 256, 16_510, 16_511, 20_000] {
        let (mut block, value) = (vec![NO_TABLE], vec![b'v'; len]);
        encode(b"name", &value, &mut block);
        let expected = vec![(b"name".to_vec(), value)];
        assert_eq!(
            loona_hpack::Decoder::new().decode(&block).unwrap(),
            expected
        );
        assert_eq!(decode(&mut Decoder::new(), &block).unwrap(), expected);
    }
}

#[test]
fn refuses_bad_blocks() {
    for (why, block) in [
        ("index zero", &b"\x80"[..]),
        ("index past the table", b"\xbe"),
        ("a table above our limit", b"\x3f\xe2\x1f"),
        ("a size update after a field", b"\x82\x20"),
        ("an endless integer", b"\xff\x80\x80\x80\x80\x00"),
        ("a string past the end", b"\x00\x05ab"),
        ("a missing value", b"\x01"),
    ] {
        assert_eq!(
            decode(&mut Decoder::new(), block),
            Err(Violation::Compression),
            "{why}"
        );
    }
}

#[test]
fn a_bomb_stops_at_the_limit() {
    let mut block = vec![];
    encode(b"big", &[b'v'; 4000], &mut block);
    block[0] = 0x40;
    block.extend([0xbe; 10_000]);

    let mut fields = 0;
    let result = Decoder::new().decode(&block, 1 << 16, |_, _| fields += 1);
    assert_eq!((result, fields), (Err(Violation::HeadersTooLarge), 16));
}

fn encode_block(encoder: &mut Encoder, fields: &Fields, indexing: Indexing) -> Vec<u8> {
    let mut block = Vec::new();
    encoder.start_block(&mut block);
    for (name, value) in fields {
        encoder.encode(name, value, indexing, &mut block);
    }
    block
}

#[test]
fn a_field_of_the_static_table_takes_one_byte() {
    let block: Vec<u8> = (1..=61).map(|index| 0x80 | index).collect();
    let fields = decode(&mut Decoder::new(), &block).unwrap();
    let encoded = encode_block(&mut Encoder::new(), &fields, Indexing::Allowed);
    assert_eq!(encoded, block);
}

#[test]
fn another_decoder_follows_our_encoder_through_evictions_and_new_sizes() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(2);
    let (mut encoder, mut ours) = (Encoder::new(), Decoder::new());
    let mut theirs = loona_hpack::Decoder::new();
    let names = [":status", "date", "x-request-id", "a", "x-b", "x-c", "age"];
    for _ in 0..2000 {
        while rng.random_ratio(1, 20) {
            encoder.set_max_table_size([0, 100, 1000, 4096, 1 << 20][rng.random_range(0..5)]);
        }
        let mut field = || {
            let name = names[rng.random_range(0..names.len())];
            let value = vec![rng.random_range(b'0'..b'3'); rng.random_range(0..5) * 70];
            (name.as_bytes().to_vec(), value)
        };
        let fields: Fields = (0..5).map(|_| field()).collect();
        let block = encode_block(&mut encoder, &fields, Indexing::Allowed);
        assert_eq!(theirs.decode(&block).unwrap(), fields);
        assert_eq!(decode(&mut ours, &block).unwrap(), fields);
    }
}

#[test]
fn a_table_that_shrank_and_grew_again_says_both() {
    let mut encoder = Encoder::new();
    encoder.set_max_table_size(0);
    encoder.set_max_table_size(30);
    let block = encode_block(&mut encoder, &Fields::new(), Indexing::Allowed);
    assert_eq!(block, [0x20, 0x20 | 30]);
}

#[test]
fn a_repeated_field_takes_one_byte_unless_it_is_secret() {
    for (name, indexing, is_indexed) in [
        ("x-team", Indexing::Allowed, true),
        ("x-team", Indexing::Never, false),
        ("authorization", Indexing::Allowed, false),
        ("set-cookie", Indexing::Allowed, false),
    ] {
        let (mut encoder, fields) = (Encoder::new(), vec![(name.into(), b"value".to_vec())]);
        let first = encode_block(&mut encoder, &fields, indexing);
        let second = encode_block(&mut encoder, &fields, indexing);
        assert_eq!(second.len() == 1, is_indexed, "{name}");
        let mut seen = None;
        let result = Decoder::new().decode_with_indexing(&first, 100, |_, _, it| seen = Some(it));
        assert_eq!((result, seen), (Ok(()), Some(indexing)));
    }
}

#[test]
fn a_larger_table_is_allowed_only_on_request() {
    let eight_kib = b"\x3f\xe1\x3f";
    assert!(decode(&mut Decoder::with_max_table_size(8192), eight_kib).is_ok());
    assert!(decode(&mut Decoder::with_max_table_size(8191), eight_kib).is_err());
}
