//! What stands in for the template engine in a build without it.

use serde_json::{Map, Value};

use crate::{Error, Result};

pub(crate) struct Template;

impl Template {
    pub fn new(_source: &str) -> Self {
        Self
    }

    pub fn render(&self, _variables: &Map<String, Value>) -> Result<String> {
        Err(Error::Template("this program was built without the feature `templates`".into()))
    }
}

pub(crate) fn dumps(_value: &Value) -> Option<String> {
    None
}
