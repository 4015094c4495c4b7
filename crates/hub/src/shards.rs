//! Names of the form `STEM-00001-of-00003.EXTENSION`.

pub(crate) struct ShardName<'a> {
    /// What all shards of the set are called.
    pub stem: &'a str,
    /// `None` for a file that stands alone.
    count: Option<u32>,
    extension: &'a str,
    path: &'a str,
}

impl<'a> ShardName<'a> {
    pub fn of(path: &'a str) -> Self {
        let (name, extension) = path.rsplit_once('.').unwrap_or((path, ""));
        let is_number = |digits: &str| digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit());
        match name.rsplitn(4, '-').collect::<Vec<_>>()[..] {
            [count, "of", number, stem] if is_number(count) && is_number(number) && count != "00000" => {
                Self { stem, count: count.parse().ok(), extension, path }
            }
            _ => Self { stem: name, count: None, extension, path },
        }
    }

    /// Every shard of its set, in order.
    pub fn whole_set(&self) -> Vec<String> {
        let Self { stem, extension, .. } = self;
        match self.count {
            Some(count) => (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.{extension}")).collect(),
            None => vec![self.path.to_owned()],
        }
    }
}
