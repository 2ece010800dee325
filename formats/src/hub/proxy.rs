//! Which proxy a request goes through. `ureq` would take one for all schemes, and pass over one that it cannot parse.

use ftc_ir::{Diagnostic, Result};
use ureq::Proxy;
use ureq::http::Uri;

use super::client::origin;

/// The values of `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`. It has no `Debug`, as they may hold passwords.
#[derive(Clone, Default)]
pub struct Proxies {
    pub http: Option<String>,
    pub https: Option<String>,
    pub all: Option<String>,
    pub exempt: Option<String>,
}

impl Proxies {
    /// As in Python, a name in lower case comes first, even if its value is empty.
    pub fn from_env() -> Self {
        let value = |name: &str| {
            let value = std::env::var_os(name).or_else(|| std::env::var_os(name.to_uppercase()))?;
            Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
        };
        Self {
            http: value("http_proxy"),
            https: value("https_proxy"),
            all: value("all_proxy"),
            exempt: value("no_proxy"),
        }
    }

    /// The proxy for `url`, with the variable that names it.
    pub(super) fn choose(&self, url: &Uri) -> Result<Option<(&'static str, Proxy)>> {
        let own =
            if url.scheme_str() == Some("http") { ("HTTP_PROXY", &self.http) } else { ("HTTPS_PROXY", &self.https) };
        let named = [own, ("ALL_PROXY", &self.all)].into_iter().find_map(|(name, value)| Some((name, value.as_ref()?)));
        let Some((variable, address)) = named.filter(|_| !self.exempts(url)) else { return Ok(None) };
        // Behind a proxy there is often no name server, so as in Python the proxy looks up the host.
        let proxy = Proxy::new(&address.replacen("socks5://", "socks5h://", 1)).map_err(|_| {
            let remedy = "write it as http://host:port or socks5://host:port, or unset it";
            Diagnostic::new(format!("{variable} is not the address of a proxy"), remedy)
        })?;
        Ok(Some((variable, proxy)))
    }

    /// An entry stands for a host and those within its domain, at the one port if it has one.
    fn exempts(&self, url: &Uri) -> bool {
        let (_, host, port) = origin(url);
        let host = host.unwrap_or_default().replace(['[', ']'], "");
        let names = [format!(".{host}"), format!(".{host}:{port}")];
        self.exempt.iter().flat_map(|list| list.split(',')).map(str::trim).any(|entry| {
            let domain = format!(".{}", entry.trim_start_matches(['*', '.']).to_ascii_lowercase());
            entry == "*" || names.iter().any(|name| name.ends_with(&domain))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scheme_chooses_the_proxy_unless_the_host_is_exempt() {
        let proxies = Proxies {
            http: None,
            https: Some("secure.test:3128".into()),
            all: Some("socks5://any.test".into()),
            exempt: Some("Mirror.test, .cache.test:8443,".into()),
        };
        for (url, expected) in [
            ("https://hub.test", Some("secure.test")),
            ("http://hub.test", Some("any.test")),
            ("https://cdn.mirror.test", None),
            ("https://nomirror.test", Some("secure.test")),
            ("https://a.cache.test:8443", None),
            ("https://a.cache.test", Some("secure.test")),
        ] {
            let chosen = proxies.choose(&url.parse().unwrap()).unwrap();
            assert_eq!(chosen.as_ref().map(|(_, proxy)| proxy.host()), expected, "{url}");
        }
    }
}
