//! The environment's variables, read as Python's client reads them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use lockstep_error::{Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// People turn a timeout off with a huge number, which must not overflow the clock.
const MAX_TIMEOUT_SECONDS: f64 = 365.0 * 24.0 * 3600.0;

/// What is needed even offline.
pub struct HubSettings {
    pub cache: PathBuf,
    pub is_offline: bool,
    pub allows_symlinks: bool,
    pub allows_progress_bars: bool,
}

impl HubSettings {
    pub fn read(variables: &Variables) -> Result<Self> {
        let cache = match variables.first(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]) {
            Some(cache) => variables.expand(cache)?,
            None => variables.hub_home()?.join("hub"),
        };
        Ok(Self {
            cache,
            is_offline: variables.is_true(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            allows_symlinks: !variables.is_true(&["HF_HUB_DISABLE_SYMLINKS"]),
            allows_progress_bars: !variables.is_true(&["HF_HUB_DISABLE_PROGRESS_BARS"]),
        })
    }
}

/// The variables that are set. An empty one counts as unset.
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn of_process() -> Self {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    /// The value of the first of `names` that is set.
    pub fn first(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.0.get(*name)).map(String::as_str)
    }

    fn is_true(&self, names: &[&str]) -> bool {
        self.first(names).is_some_and(|value| ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str()))
    }

    pub fn endpoint(&self) -> &str {
        self.first(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co").trim_end_matches('/')
    }

    /// Zero stands for the default.
    pub fn timeout(&self, name: &str) -> Result<Duration> {
        let Some(value) = self.first(&[name]) else { return Ok(DEFAULT_TIMEOUT) };
        match value.trim().parse::<f64>() {
            Ok(0.0) => Ok(DEFAULT_TIMEOUT),
            Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(seconds.min(MAX_TIMEOUT_SECONDS))),
            _ => Err(Error::input(format!("{name} is {value:?}, which is not a number of seconds"))),
        }
    }

    /// From the chosen profile alone; else from a variable; else from the file that `hf auth login` writes.
    pub fn token(&self) -> Result<Option<String>> {
        if self.is_true(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
            return Ok(None);
        }
        if let Some(profile) = self.first(&["HF_PROFILE"]) {
            let stored = read_if_present(&self.token_file()?.with_file_name("stored_tokens"))?;
            return Ok(stored.as_deref().and_then(|stored| token_of_profile(stored, profile)).and_then(clean_token));
        }
        if let Some(token) = self.first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean_token) {
            return Ok(Some(token));
        }
        // A user without a home folder has not logged in.
        let Ok(file) = self.token_file() else { return Ok(None) };
        Ok(read_if_present(&file)?.as_deref().and_then(clean_token))
    }

    fn token_file(&self) -> Result<PathBuf> {
        match self.first(&["HF_TOKEN_PATH"]) {
            Some(path) => self.expand(path),
            None => Ok(self.hub_home()?.join("token")),
        }
    }

    /// Under `~/.cache` on every system, whatever its own convention.
    fn hub_home(&self) -> Result<PathBuf> {
        match self.first(&["HF_HOME"]) {
            Some(home) => self.expand(home),
            None => Ok(self.expand(self.first(&["XDG_CACHE_HOME"]).unwrap_or("~/.cache"))?.join("huggingface")),
        }
    }

    /// Expands a leading `~`, then `$NAME` and `${NAME}`, since a Dockerfile or a workflow leaves them as they are.
    fn expand(&self, path: &str) -> Result<PathBuf> {
        let expanded = PathBuf::from(self.substitute(path));
        let Ok(below_home) = expanded.strip_prefix("~") else { return Ok(expanded) };
        let home = dirs::home_dir().ok_or_else(|| {
            Error::environment("this user has no home folder").with_hint("set HF_HOME to a full path")
        })?;
        Ok(home.join(below_home))
    }

    /// A name that is not set stays as it is written.
    fn substitute(&self, text: &str) -> String {
        let mut pieces = text.split('$');
        let mut result: String = pieces.next().into_iter().collect();
        for piece in pieces {
            let name_length = piece.find(|each: char| !each.is_ascii_alphanumeric() && each != '_');
            let braced = piece.strip_prefix('{').and_then(|inner| inner.split_once('}'));
            let (name, tail) = braced.unwrap_or(piece.split_at(name_length.unwrap_or(piece.len())));
            match self.first(&[name]) {
                Some(value) => result.extend([value, tail]),
                None => result.extend(["$", piece]),
            }
        }
        result
    }
}

impl<Text: Into<String>> FromIterator<(Text, Text)> for Variables {
    fn from_iter<Pairs: IntoIterator<Item = (Text, Text)>>(pairs: Pairs) -> Self {
        let pairs = pairs.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self(pairs.filter(|(_, value): &(String, String)| !value.is_empty()).collect())
    }
}

fn read_if_present(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text)),
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        Err(cause) => Err(Error::reading(path, cause).with_hint("set HF_TOKEN, or HF_HUB_DISABLE_IMPLICIT_TOKEN=1")),
    }
}

/// `stored` is an INI file with a section for each login.
fn token_of_profile<'a>(stored: &'a str, profile: &str) -> Option<&'a str> {
    let heading = format!("[oauth-{profile}]");
    let section = stored.lines().skip_while(|line| line.trim() != heading).skip(1);
    let mut fields = section.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
    fields.find(|(key, _)| key.trim() == "hf_token").map(|(_, token)| token)
}

/// A pasted token often brings a line break with it.
fn clean_token(token: &str) -> Option<String> {
    Some(token.trim().replace(['\r', '\n'], "")).filter(|token| !token.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(pairs: &[(&str, &str)]) -> Variables {
        pairs.iter().copied().collect()
    }

    fn settings(pairs: &[(&str, &str)]) -> HubSettings {
        HubSettings::read(&variables(pairs)).unwrap()
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let all =
            [("HF_HUB_CACHE", "/a"), ("HUGGINGFACE_HUB_CACHE", "/b"), ("HF_HOME", "/c"), ("XDG_CACHE_HOME", "/d")];
        for (first, expected) in ["/a", "/b", "/c/hub", "/d/huggingface/hub"].into_iter().enumerate() {
            assert_eq!(settings(&all[first..]).cache, Path::new(expected));
        }
        assert_eq!(settings(&[("HF_HOME", "")]).cache, dirs::home_dir().unwrap().join(".cache/huggingface/hub"));
    }

    #[test]
    fn paths_are_expanded() {
        assert_eq!(settings(&[("HF_HOME", "~/hf")]).cache, dirs::home_dir().unwrap().join("hf/hub"));
        let cache = settings(&[("HF_HUB_CACHE", "$DISK/${USER}x/$UNSET/a~$"), ("DISK", "/mnt"), ("USER", "me")]).cache;
        assert_eq!(cache, Path::new("/mnt/mex/$UNSET/a~$"));
    }

    #[test]
    fn the_hubs_own_switch_for_offline_wins() {
        assert!(settings(&[("TRANSFORMERS_OFFLINE", "Yes"), ("HF_HUB_OFFLINE", "")]).is_offline);
        assert!(!settings(&[("TRANSFORMERS_OFFLINE", "1"), ("HF_HUB_OFFLINE", "0")]).is_offline);
    }

    #[test]
    fn any_timeout_fits_the_clock_or_is_refused() {
        let seconds = |value| variables(&[("T", value)]).timeout("T").ok().map(|timeout| timeout.as_secs());
        assert_eq!(["", "0", "3"].map(seconds), [Some(10), Some(10), Some(3)]);
        assert_eq!(["1500000000", "99999999999999999999999"].map(seconds), [Some(31_536_000); 2]);
        assert_eq!(["-1", "soon", "nan"].map(seconds), [None; 3]);
    }

    #[test]
    fn the_token_comes_from_the_first_source_that_has_one() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("token"), "login\n").unwrap();
        fs::write(home.path().join("other"), "path").unwrap();
        fs::write(home.path().join("stored_tokens"), "[oauth-a]\nhf_token = first\n\n[oauth-b]\nhf_token = second\n")
            .unwrap();
        let sources = [
            (("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), None),
            (("HF_PROFILE", "b"), Some("second")),
            (("HF_TOKEN", " new\r\n"), Some("new")),
            (("HUGGING_FACE_HUB_TOKEN", "old"), Some("old")),
            (("HF_TOKEN_PATH", "$HF_HOME/other"), Some("path")),
            (("HF_HOME", home.path().to_str().unwrap()), Some("login")),
        ];
        for (first, (_, expected)) in sources.iter().enumerate() {
            let variables: Variables = sources[first..].iter().map(|(pair, _)| *pair).collect();
            assert_eq!(variables.token().unwrap().as_deref(), *expected);
        }
    }
}
