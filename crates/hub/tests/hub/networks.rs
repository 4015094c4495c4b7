//! Networks that fail, servers that refuse, and proxies.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::time::Duration;

use quantloom_hub::{ErrorKind, Event, Settings};

use crate::harness::{MODEL, Trial, WEIGHTS, contents};
use crate::mock::{Answer, Mock, Request};

fn is_weights(request: &Request) -> bool {
    request.path == "/files/model.safetensors"
}

#[test]
fn every_request_is_retried_after_a_drop_or_a_passing_status() {
    let faults: [fn(&mut Answer); 6] = [
        |answer| answer.cut_at = Some(0),
        |answer| answer.cut_at = Some(7),
        |answer| *answer = Answer::empty(408, &[]),
        |answer| *answer = Answer::empty(429, &[]),
        |answer| *answer = Answer::empty(503, &["Retry-After: Wed, 21 Oct 2015 07:28:00 GMT"]),
        |answer| *answer = Answer::empty(522, &[]),
    ];
    for fault in faults {
        let trial = Trial::new(&MODEL);
        let mut seen = std::collections::BTreeSet::new();
        trial.hub.misbehave(move |request, answer| {
            if answer.status != 307 && seen.insert(request.path.clone()) {
                fault(answer);
            }
        });
        trial.assert_fetches();
        assert_eq!(trial.waits.borrow().len(), 2 + MODEL.len());
    }
}

#[test]
fn waits_double_up_to_eightfold_and_the_sixth_failure_is_final() {
    let trial = Trial::new(&MODEL);
    trial.hub.misbehave(|_, answer| *answer = Answer::empty(500, &[]));
    trial.assert_refuses("org/name", ErrorKind::Network, &["org/name@main", "500", "6 tries", "not in the cache"]);
    assert_eq!(*trial.waits.borrow(), [1, 2, 4, 8, 8].map(Duration::from_millis));
    assert_eq!(trial.hub.take_requests().len(), 6);
}

#[test]
fn the_server_may_set_the_wait_and_the_listener_may_end_it() {
    let cases: [(u16, &[&str], u64); 3] = [
        (503, &["Retry-After: 200"], 201),
        (429, &["RateLimit: \"api\";r=0;t=255", "Retry-After: 200"], 256),
        (429, &["RateLimit: \"api\";r=9;t=255", "Retry-After: 200"], 201),
    ];
    for (status, headers, seconds) in cases {
        let trial = Trial::new(&MODEL);
        trial.hub.misbehave(move |_, answer| *answer = Answer::empty(status, headers));
        let announced = Cell::new(None);
        let stop_while_waiting = |event: Event| match event {
            Event::Retrying { wait, .. } => {
                announced.set(Some(wait));
                ControlFlow::Continue(())
            }
            _ if announced.get().is_some() => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        };
        assert_eq!(trial.fetch_with("org/name", &stop_while_waiting).unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(announced.get(), Some(Duration::from_secs(seconds)));
    }
    let trial = Trial::new(&MODEL);
    trial.hub.misbehave(|_, answer| *answer = Answer::empty(429, &["Retry-After: 18446744073709551615"]));
    trial.assert_refuses("org/name", ErrorKind::Network, &["wait of 18446744073709551615 seconds"]);
}

#[test]
fn a_stalled_answer_times_out_and_goes_on_where_it_stopped() {
    let mut trial = Trial::new(&MODEL);
    trial.settings.api_timeout = Duration::from_millis(300);
    trial.settings.download_timeout = Duration::from_millis(300);
    let mut is_first = true;
    trial.hub.misbehave(move |request, answer| {
        let from_the_start = is_weights(request) && request.range() == Some((0, 999));
        answer.cut_at = if std::mem::take(&mut is_first) { Some(0) } else { from_the_start.then_some(400) };
        answer.stalls = answer.cut_at.is_some();
    });
    trial.assert_fetches();
    assert_eq!(trial.ranges(WEIGHTS).last(), Some(&(400, 999)));
}

#[test]
fn a_line_may_break_any_number_of_times_while_bytes_get_through() {
    let trial = Trial::new(&MODEL);
    trial.hub.misbehave(|request, answer| answer.cut_at = is_weights(request).then_some(50));
    trial.assert_fetches();
    assert_eq!(trial.ranges(WEIGHTS).len(), 20);
}

#[test]
fn files_are_read_in_bounded_ranges() {
    let mut trial = Trial::new(&MODEL);
    trial.settings.range_bytes = 400;
    trial.hub.served().files.insert("merges.txt".into(), Vec::new());
    trial.assert_fetches();
    assert_eq!(trial.ranges(WEIGHTS), [(0, 399), (400, 799), (800, 999)]);
    assert_eq!(std::fs::read(trial.in_snapshot("merges.txt")).unwrap(), b"");
}

#[test]
fn a_server_that_ignores_ranges_serves_even_after_a_break() {
    let mut trial = Trial::new(&MODEL);
    trial.settings.range_bytes = 100;
    let mut cuts = vec![700, 200, 300];
    trial.hub.misbehave(move |request, answer| {
        if is_weights(request) {
            *answer = Answer { body: contents(WEIGHTS), cut_at: cuts.pop(), ..Answer::empty(200, &[]) };
        }
    });
    trial.assert_fetches();
    assert_eq!(trial.ranges(WEIGHTS), [(0, 99), (300, 399), (300, 399), (700, 799)]);
}

#[test]
fn a_damaged_file_never_reaches_the_snapshot() {
    for (name, hash) in [(WEIGHTS, "SHA-256"), ("config.json", "git hash")] {
        let damages: [fn(&mut Vec<u8>); 2] = [|body| body[0] ^= 1, |body| body.push(0)];
        for damage in damages {
            let trial = Trial::new(&MODEL);
            trial.hub.misbehave(move |request, answer| {
                if request.path == format!("/files/{name}") {
                    damage(&mut answer.body);
                }
            });
            trial.assert_refuses("org/name", ErrorKind::Network, &[name, hash]);
            assert!(!trial.in_snapshot(name).exists());
            trial.hub.misbehave(|_, _| {});
            trial.assert_fetches();
        }
    }
}

#[test]
fn a_gated_repository_is_about_access() {
    let mut trial = Trial::new(&MODEL);
    let hash = quantloom_checkpoint::sha256(&contents(WEIGHTS));
    trial.hub.misbehave(move |_, answer| {
        answer.body = String::from_utf8_lossy(&answer.body).replace(&hash, &"*".repeat(64)).into();
    });
    trial.assert_refuses("org/name", ErrorKind::Access, &["gated", "the token has no access"]);
    trial.settings.token = None;
    trial.hub.misbehave(|_, answer| {
        if answer.status == 307 {
            *answer = Answer::empty(401, &["X-Error-Code: GatedRepo", "X-Error-Message: It is restricted."]);
        }
    });
    trial.assert_refuses("org/name", ErrorKind::Access, &["It is restricted.", "it is gated", "HF_TOKEN"]);
    trial.assert_refuses("org/other", ErrorKind::Access, &["org/other", "no such model"]);
    trial.assert_refuses("org/name@v9", ErrorKind::BadInput, &["org/name@v9", "no such revision"]);
    assert!(trial.waits.borrow().is_empty());
}

#[test]
fn the_token_does_not_follow_a_redirect_to_another_server() {
    let trial = Trial::new(&MODEL);
    let storage = Mock::start(trial.hub.served().files.clone());
    let elsewhere = format!("Location: {}", storage.endpoint);
    trial.hub.misbehave(move |_, answer| {
        answer.headers.iter_mut().for_each(|header| *header = header.replace("Location: ", &elsewhere));
    });
    trial.assert_fetches();
    assert!(trial.hub.take_requests().iter().all(|request| request.head.contains("authorization: bearer secret")));
    let tokens: Vec<_> = storage.take_requests().iter().map(|request| request.head.contains("secret")).collect();
    assert_eq!(tokens, [false; MODEL.len()]);

    trial.hub.misbehave(|_, answer| *answer = Answer::empty(302, &["Location: /again"]));
    trial.assert_refuses("org/other", ErrorKind::Network, &["redirects more than 20 times"]);
}

fn behind_proxy(trial: &mut Trial, endpoint: &str, proxies: &[(&str, &str)]) {
    let home = trial.settings.cache.to_str().unwrap();
    let variables = [&[("HF_HOME", home), ("HF_ENDPOINT", endpoint)], proxies].concat();
    trial.settings = Settings::from_variables(variables).unwrap();
}

#[test]
fn http_and_socks_proxies_are_used() {
    for (variable, scheme, opening) in [
        ("HTTP_PROXY", "http", "get http://hub.invalid/"),
        ("ALL_PROXY", "socks5", "socks to hub.invalid\n"),
        ("http_proxy", "socks5h", "socks to hub.invalid\n"),
    ] {
        let mut trial = Trial::new(&MODEL);
        let proxy = trial.hub.endpoint.replace("http", scheme);
        behind_proxy(&mut trial, "http://hub.invalid", &[(variable, &proxy)]);
        trial.assert_fetches();
        assert!(trial.hub.take_requests().iter().all(|request| request.head.starts_with(opening)));
    }
}

#[test]
fn a_proxy_that_cannot_be_used_is_refused_unless_the_host_is_exempt() {
    let mut trial = Trial::new(&MODEL);
    let endpoint = trial.hub.endpoint.clone();
    let proxy = ("ALL_PROXY", "gopher://me:password@127.0.0.1");
    behind_proxy(&mut trial, &endpoint, &[proxy]);
    trial.assert_refuses("org/name", ErrorKind::BadInput, &["ALL_PROXY is not the URL of"]);
    assert!(trial.hub.take_requests().is_empty());
    behind_proxy(&mut trial, &endpoint, &[proxy, ("NO_PROXY", "localhost, 127.0.0.1")]);
    trial.assert_fetches();
}
