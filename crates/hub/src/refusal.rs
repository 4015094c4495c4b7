//! What an answer other than success means.

use std::time::Duration;

use ureq::http::{HeaderMap, StatusCode};

use crate::error::{Error, ErrorKind};
use crate::retry::Failure;

const SIGN_IN: &str = "set HF_TOKEN or run `hf auth login`";

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().trim()
}

pub(crate) fn gated(has_token: bool) -> Error {
    let ask = "ask for access on its page on the hub";
    let message = match has_token {
        true => format!("it is gated, and the token has no access: {ask}, and let the token read gated repositories"),
        false => format!("it is gated, and no token was sent: {ask}, then {SIGN_IN}"),
    };
    Error::new(ErrorKind::Access, message)
}

pub(crate) fn explain(host: &str, status: StatusCode, headers: &HeaderMap, sent_token: bool) -> Failure {
    let code = status.as_u16();
    let answer = match header(headers, "x-error-message") {
        "" => format!("{host} answers {code}"),
        message => format!("{host} answers {code} ({message})"),
    };
    let denied = |meaning: &str| Error::new(ErrorKind::Access, format!("{answer}: {meaning}"));
    let error = match (header(headers, "x-error-code"), code) {
        ("GatedRepo", _) => gated(sent_token).about(&answer),
        ("RevisionNotFound", _) => Error::bad_input(format!("{answer}: there is no such revision")),
        ("EntryNotFound", _) => denied("there is no such file"),
        ("EgressLimitReached", _) => denied("the limit on downloads is used up"),
        (_, 408 | 429 | 500..) => {
            return Failure::Passing { cause: Error::network(answer), asked_wait: asked_wait(status, headers) };
        }
        (_, 401) if sent_token => denied("the token is invalid or has expired, or there is no such model"),
        (_, 401 | 403 | 404) if sent_token => denied("there is no such model, or the token has no access to it"),
        (_, 401 | 403 | 404) => denied(&format!("there is no such model, or it is private or gated; if so, {SIGN_IN}")),
        (_, 407) => Error::network(format!("{answer}: the proxy's URL needs a valid user and password")),
        _ => Error::network(answer),
    };
    Failure::Final(error)
}

/// The time until a spent rate limit resets, or else `Retry-After`.
fn asked_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    // As in `"api";r=0;t=55`: no requests remain, for 55 seconds.
    let limit = header(headers, "ratelimit");
    let field = |name| limit.split([';', ',']).find_map(|field| field.trim().strip_prefix(name));
    let is_spent = status == StatusCode::TOO_MANY_REQUESTS && field("r=") == Some("0");
    let seconds = field("t=").filter(|_| is_spent).unwrap_or(header(headers, "retry-after"));
    seconds.parse().ok().map(Duration::from_secs)
}
