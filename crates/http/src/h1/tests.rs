//! The machine alone. Each dialogue is played whole, and again cut at every byte.

use std::time::Duration;

use crate::filter::tests::deny_path;
use crate::{Error, Received, Simulation};

use Step::{App, AppGets, Client, ClientGets};

/// With these, the filters add nothing.
const HEADERS: &str = "Host: a\r\nx-request-id: 1\r\nx-forwarded-proto: http\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const DENIED: &str = "HTTP/1.1 403 Forbidden\r\ncontent-length: 19\r\ncontent-type: text/plain\r\n\r\nRBAC: access denied";

/// `@` stands for [`HEADERS`]. Sending nothing is a FIN.
#[derive(Clone, Copy)]
enum Step<'a> {
    Client(&'a str),
    App(&'a str),
    /// All that has come since the last such step.
    ClientGets(&'a str),
    AppGets(&'a str),
}

/// Plays the steps with the `cut`th of all the bytes sent starting a new read, before which the
/// state is saved and restored.
fn play_cut(steps: &[Step<'_>], mut cut: usize) -> Simulation {
    let mut simulation = Simulation::new(&deny_path("/admin"));
    for (index, &step) in steps.iter().enumerate() {
        let (Client(text) | App(text) | ClientGets(text) | AppGets(text)) = step;
        let (text, upstream) = (text.replace('@', HEADERS), simulation.upstreams.len() - 1);
        let received = match step {
            ClientGets(_) => &mut simulation.client,
            AppGets(_) => &mut simulation.upstreams[upstream],
            Client(_) | App(_) => {
                let (first, second) = text.as_bytes().split_at(cut.min(text.len()));
                for part in [first, second] {
                    match step {
                        _ if part.is_empty() && !text.is_empty() => {}
                        Client(_) => simulation.client_sends(part),
                        _ => simulation.upstream_sends(upstream, part),
                    }
                    simulation.save_and_restore();
                }
                cut = cut.checked_sub(text.len()).unwrap_or(usize::MAX);
                continue;
            }
        };
        let bytes = std::mem::take(&mut received.bytes);
        assert_eq!(String::from_utf8_lossy(&bytes), text, "step {index}");
    }
    simulation
}

/// Returns the end of the run without a cut, which every other must match.
fn play(steps: &[Step<'_>]) -> Simulation {
    let whole = play_cut(steps, usize::MAX);
    let sent = steps.iter().map(|step| match step {
        Client(text) | App(text) => text.replace('@', HEADERS).len(),
        _ => 0,
    });
    for cut in 0..sent.sum() {
        assert_eq!(play_cut(steps, cut).client, whole.client, "cut at {cut}");
    }
    whole
}

fn status(received: &Received) -> &str {
    str::from_utf8(&received.bytes[9..12]).unwrap()
}

#[test]
fn pipelined_requests_go_one_at_a_time_and_leave_no_buffer() {
    let mut simulation = play(&[
        Client(
            "POST /a/../1 HTTP/1.1\n@Content-Length: 03\nA: b\r\n c\n\none\r\nGET /admin HTTP/1.1\r\n@\r\nHEAD /2 HTTP/1.1\r\n@\r\n",
        ),
        AppGets("POST /1 HTTP/1.1\r\n@Content-Length: 3\r\nA: b c\r\n\r\none"),
        App(OK),
        ClientGets(&format!("{OK}{DENIED}")),
        AppGets("HEAD /2 HTTP/1.1\r\n@\r\n"),
        App("HTTP/1.1 103 Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"),
        ClientGets(
            "HTTP/1.1 103 Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n",
        ),
    ]);
    assert_eq!(simulation.held_bytes(), 0);
    assert!(!simulation.client.is_finished);
}

#[test]
fn chunks_lose_their_extensions_and_keep_their_trailers() {
    play(&[
        Client(
            "PUT / HTTP/1.1\r\n@Transfer-Encoding: chunked\r\n\r\n001 ;a=b\r\nx\r\n0\r\nHost: b\r\nSum: 1\r\n 2\r\n\r\n",
        ),
        AppGets(
            "PUT / HTTP/1.1\r\n@Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nSum: 1 2\r\n\r\n",
        ),
        App(
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n1\r\ny\r\n0\r\nSum: 3\r\n\r\n",
        ),
        ClientGets(
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\ny\r\n0\r\nSum: 3\r\n\r\n",
        ),
    ]);
}

#[test]
fn the_coding_identity_leaves_a_body_as_it_is() {
    let simulation = play(&[
        Client("GET / HTTP/1.1\r\n@\r\n"),
        App("HTTP/1.1 200 OK\r\nTransfer-Encoding: identity\r\nConnection: close\r\n\r\nbody"),
        App(""),
        ClientGets("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nbody"),
    ]);
    assert!(simulation.client.is_finished && !simulation.client.is_reset);
}

#[test]
fn a_websocket_is_relayed_until_policy_refuses_its_handshake() {
    let offer = "GET /chat HTTP/1.1\r\n@Connection: upgrade\r\nUpgrade: websocket\r\n\r\n";
    let accepted = "HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\nhello";
    let mut simulation = play(&[
        Client(&format!("{offer}early")),
        AppGets(offer),
        App(accepted),
        ClientGets(accepted),
        AppGets("early"),
    ]);
    simulation.set_policy(&deny_path("/other"));
    assert!(simulation.error.is_none());
    simulation.set_policy(&deny_path("/chat"));
    assert!(matches!(simulation.error, Some(Error::Revoked(_))));
}

#[test]
fn a_response_that_nothing_asked_for_answers_no_later_request() {
    let steps = [
        Client("GET /1 HTTP/1.1\r\n@\r\nGET /2 HTTP/1.1\r\n@\r\n"),
        App(&format!("{OK}HTTP/1.1 204 Surplus\r\n\r\n")),
        ClientGets(OK),
        AppGets("GET /2 HTTP/1.1\r\n@\r\n"),
    ];
    let simulation = play_cut(&steps, usize::MAX);
    assert!(simulation.upstreams.len() == 2 && simulation.upstreams[0].is_reset);
}

#[test]
fn blank_lines_around_a_response_are_dropped_and_end_nothing() {
    let get = "GET / HTTP/1.1\r\n@\r\n";
    let mut simulation = play(&[
        Client(get),
        App(&format!("{OK}\r\n")),
        Client(get),
        App(&format!("\n\r\n{OK}")),
        ClientGets(&OK.repeat(2)),
        Client(get),
    ]);
    assert!(simulation.upstreams.len() == 1 && !simulation.client.is_finished);
    // If they were held, each further one would have all of them parsed again.
    simulation.upstream_sends(0, &[b'\n'; 100_000]);
    assert!(simulation.held_bytes() < 10_000);
}

#[test]
fn a_refused_body_is_skipped_only_if_it_has_all_come() {
    let head = "PUT /admin HTTP/1.1\r\n@Content-Length: 4\r\n\r\n";
    let whole = [
        Client(&format!("{head}bodyGET / HTTP/1.1\r\n@\r\n")),
        ClientGets(DENIED),
        AppGets("GET / HTTP/1.1\r\n@\r\n"),
    ];
    assert!(!play_cut(&whole, usize::MAX).client.is_finished);
    let simulation = play(&[
        Client(&format!("{head}bo")),
        Client("dyGET / HTTP/1.1\r\n@\r\n"),
        AppGets(""),
    ]);
    assert!(status(&simulation.client) == "403" && simulation.client.is_finished);
}

#[test]
fn a_body_that_breaks_off_resets_the_application() {
    let extension = format!("1;{}", "x".repeat(20_000));
    let trailer = format!("0\r\na: {}", "x".repeat(70_000));
    for (body, expected) in [
        ("1\r\nxy", "400"),
        ("0\r\na: b\n\r\n", "400"),
        ("", "400"),
        (&extension, "400"),
        (&trailer, "431"),
    ] {
        let steps = [
            Client("PUT / HTTP/1.1\r\n@Transfer-Encoding: chunked\r\n\r\n"),
            Client(body),
        ];
        let simulation = play_cut(&steps, usize::MAX);
        assert_eq!(status(&simulation.client), expected);
        assert!(simulation.upstreams[0].is_reset && simulation.client.is_finished);
    }
}

#[test]
fn a_response_head_may_be_large_but_not_endless() {
    for (lines, expected) in [(4000, "200"), (6000, "502")] {
        let cookies = format!("Set-Cookie: a={}\r\n", "b".repeat(84)).repeat(lines);
        let response = format!("HTTP/1.1 200 OK\r\n{cookies}Content-Length: 0\r\n\r\n");
        let mut simulation = play_cut(&[Client("GET / HTTP/1.1\r\n@\r\n")], usize::MAX);
        for part in response.as_bytes().chunks(1000) {
            simulation.upstream_sends(0, part);
        }
        assert_eq!(status(&simulation.client), expected);
        assert_eq!(
            simulation.client.bytes == response.as_bytes(),
            expected == "200"
        );
    }
}

#[test]
fn only_an_unfinished_head_has_a_deadline() {
    let mut simulation = play(&[Client("GET / HTTP/1.1\r\n@\r\n\r\n"), App(OK)]);
    simulation.wait(Duration::from_secs(3600));
    for part in ["GET / HTTP/1.1\r\n", "Host: a\r\n"] {
        assert!(simulation.error.is_none());
        simulation.client_sends(part.as_bytes());
        simulation.wait(Duration::from_secs(16));
    }
    assert!(matches!(simulation.error, Some(Error::HeadTimeout)));
}

#[test]
fn a_drain_closes_after_the_response() {
    let mut simulation = Simulation::new(&deny_path("/admin"));
    simulation.drain();
    simulation.client_sends(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    simulation.upstream_sends(0, OK.as_bytes());
    let closing = OK.replace("\r\n\r\n", "\r\nconnection: close\r\n\r\n");
    assert_eq!(simulation.client.bytes, closing.as_bytes());
    assert!(simulation.client.is_finished && simulation.upstreams[0].is_finished);
}

#[test]
fn more_refusals_than_one_turn_allows_are_all_answered() {
    let requests = "GET /admin HTTP/1.1\r\n@\r\n".repeat(1000);
    let steps = [
        Client(&requests),
        Client(""),
        ClientGets(&DENIED.repeat(1000)),
    ];
    assert!(play_cut(&steps, usize::MAX).client.is_finished);
}

#[test]
fn the_usual_request_allocates_nothing() {
    let mut simulation = Simulation::new(&deny_path("/admin"));
    let counts = [(); 4].map(|()| {
        let heap = allocation_counter::measure(|| {
            simulation.client_sends(b"POST /a?b HTTP/1.1\r\nHost: a\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nhi");
            simulation.upstream_sends(0, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n");
        });
        assert_eq!(status(&simulation.client), "200");
        simulation.client.bytes.clear();
        simulation.upstreams[0].bytes.clear();
        heap.count_total
    });
    assert!(
        counts[0] > 0 && counts[3] == 0,
        "the first requests fill the pool: {counts:?}"
    );
}
