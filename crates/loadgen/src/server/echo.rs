//! The HTTP echo.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderValue, Method, StatusCode, Version};
use http_body_util::Either;
use hyper::body::Body as _;

use super::echo_params::EchoParams;
use super::guard;
use super::http::{HttpError, MAX_BODY, Query, Request, Response, next_chunk, read_body, whole};

pub(super) struct Echo {
    /// Every `size=` reply is a slice of these random bytes.
    payload: Bytes,
    max_delay: Duration,
    default_query: String,
    requests: AtomicU64,
}

impl Echo {
    pub(super) fn new(max_size: usize, max_delay: Duration, default_query: String) -> Self {
        let mut payload = vec![0; max_size];
        rand::fill(&mut payload[..]);
        Self {
            payload: payload.into(),
            max_delay,
            default_query,
            requests: AtomicU64::new(0),
        }
    }

    pub(super) fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }

    pub(super) async fn answer(&self, mut request: Request) -> Result<Response, HttpError> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        let query = Query(request.head.uri.query().unwrap_or(&self.default_query));
        let EchoParams {
            status,
            size,
            gzip,
            mut headers,
            ..
        } = self.apply_params(query).await;
        let gzip = gzip
            && request
                .header("accept-encoding")
                .is_some_and(|list| list.contains("gzip"));
        let silent = matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        // An HTTP/1 client may not read until it has sent everything, so only HTTP/2 is streamed.
        let streamed = request.head.version == Version::HTTP_2
            && request.head.method != Method::HEAD
            && !(gzip || silent || size.is_some() || request.body.is_end_stream());
        let content_type = match size {
            Some(_) => Some(HeaderValue::from_static("application/octet-stream")),
            None => request.head.headers.remove(CONTENT_TYPE),
        };
        if let Some(content_type) = content_type {
            headers.entry(CONTENT_TYPE).or_insert(content_type);
        }
        guard::sandbox(&request, &mut headers);

        let body = if streamed {
            Either::Right(request.body)
        } else if size.is_some() || silent {
            while next_chunk(&mut request.body).await?.is_some() {}
            let size = size.filter(|_| !silent).unwrap_or(0);
            whole(encode(
                self.payload.slice(..size.min(self.payload.len())),
                gzip && !silent,
            ))
        } else {
            whole(encode(read_body(&mut request.body, MAX_BODY).await?, gzip))
        };
        if gzip && !silent {
            headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let mut response = Response::new(body);
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }

    /// Decides what `query` asks for, and waits out its delay.
    pub(super) async fn apply_params(&self, query: Query<'_>) -> EchoParams {
        let params = EchoParams::new(query, || rand::random::<f64>() * 100.0);
        let delay = params.delay.min(self.max_delay);
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        params
    }
}

fn encode(bytes: Bytes, gzip: bool) -> Bytes {
    if !gzip {
        return bytes;
    }
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder
        .write_all(&bytes)
        .and_then(|()| encoder.finish())
        .expect("a vector grows as needed")
        .into()
}
