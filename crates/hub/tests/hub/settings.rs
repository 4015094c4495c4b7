//! Environment variables.

use std::fs;
use std::path::Path;
use std::time::Duration;

use quantloom_hub::{ErrorKind, Settings};

use crate::harness::{MODEL, Trial};

fn settings(home: &Path, variables: &[(&str, &str)]) -> Result<Settings, quantloom_hub::Error> {
    let basics = [("HOME", home.to_str().unwrap()), ("USER", "me"), ("PLACE", "y")];
    Settings::from_variables([&basics[..], variables].concat())
}

#[test]
fn paths_are_expanded() {
    let home = tempfile::tempdir().unwrap();
    let cases: [(&[(&str, &str)], &str); 7] = [
        (&[], ".cache/huggingface/hub"),
        (&[("HF_HOME", "~/x")], "x/hub"),
        (&[("HF_HOME", "~me/x")], "x/hub"),
        (&[("HF_HOME", "$HOME/${PLACE}z/$UNSET")], "yz/$UNSET/hub"),
        (&[("XDG_CACHE_HOME", "~/$PLACE")], "y/huggingface/hub"),
        (&[("HF_HOME", "~/x"), ("HUGGINGFACE_HUB_CACHE", "~/old")], "old"),
        (&[("HF_HUB_CACHE", "~/new"), ("HUGGINGFACE_HUB_CACHE", "~/old")], "new"),
    ];
    for (variables, cache) in cases {
        assert_eq!(settings(home.path(), variables).unwrap().cache, home.path().join(cache));
    }
}

#[test]
fn the_token_comes_from_a_profile_a_variable_or_a_file() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("token"), "stored\r\n").unwrap();
    fs::write(home.path().join("stored_tokens"), "[a]\nhf_token = a\n\n[oauth-work]\nhf_token = profile\n").unwrap();
    let cases: [(&[(&str, &str)], _); 6] = [
        (&[], None),
        (&[("HF_HOME", "~"), ("HF_TOKEN", "")], Some("stored")),
        (&[("HF_TOKEN_PATH", "~/token")], Some("stored")),
        (&[("HF_HOME", "~"), ("HUGGING_FACE_HUB_TOKEN", " old\n")], Some("old")),
        (&[("HF_HOME", "~"), ("HF_TOKEN", "new"), ("HF_PROFILE", "work")], Some("profile")),
        (&[("HF_TOKEN", "new"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "On")], None),
    ];
    for (variables, token) in cases {
        assert_eq!(settings(home.path(), variables).unwrap().token.as_deref(), token);
    }
}

#[test]
fn any_timeout_works_and_a_malformed_variable_is_named() {
    let home = tempfile::tempdir().unwrap();
    for (text, seconds) in [("0", 10), ("60", 60), ("18446744073709551615", 86_400), ("1e999", 86_400)] {
        let read = settings(home.path(), &[("HF_HUB_ETAG_TIMEOUT", text), ("HF_HUB_DOWNLOAD_TIMEOUT", text)]).unwrap();
        assert_eq!([read.api_timeout, read.download_timeout], [Duration::from_secs(seconds); 2]);
        let mut trial = Trial::new(&MODEL);
        trial.settings.api_timeout = read.api_timeout;
        trial.settings.download_timeout = read.download_timeout;
        trial.assert_fetches();
    }
    let timeout = "HF_HUB_DOWNLOAD_TIMEOUT";
    for (name, value) in [(timeout, "-1"), (timeout, "nan"), ("HF_HOME", "~other/x"), ("HF_PROFILE", "none")] {
        let error = settings(home.path(), &[(name, value)]).err().unwrap();
        assert!(error.kind() == ErrorKind::BadInput && error.to_string().starts_with(name), "{error}");
    }
}
