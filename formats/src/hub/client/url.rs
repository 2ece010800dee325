//! Addresses.

use ureq::http::Uri;

pub fn escape(segment: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    segment.bytes().map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

/// The scheme, host and port.
pub fn origin(url: &Uri) -> (Option<&str>, Option<String>, u16) {
    let usual_port = if url.scheme_str() == Some("http") { 80 } else { 443 };
    (url.scheme_str(), url.host().map(str::to_ascii_lowercase), url.port_u16().unwrap_or(usual_port))
}

/// For messages: an address without its password, or the signature in its query.
pub fn host(url: &Uri) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}", url.scheme_str().unwrap_or_default(), url.host().unwrap_or_default())
}

/// Where `link` leads from `base`. Within one origin, a password in `base` is kept.
pub fn join(base: &Uri, link: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let path = match link.parse::<Uri>().ok().filter(|url| url.scheme().is_some()) {
        Some(url) if origin(&url) != origin(base) => return Some(url),
        Some(url) => url.path_and_query()?.to_string(),
        None if link.starts_with("//") => return format!("{scheme}:{link}").parse().ok(),
        None if link.starts_with('/') => link.to_owned(),
        None if link.starts_with('?') => format!("{}{link}", base.path()),
        None => {
            let (mut folder, mut rest) = (base.path().rsplit_once('/')?.0, link.trim_start_matches("./"));
            while let Some(further) = rest.strip_prefix("../") {
                (folder, rest) = (folder.rsplit_once('/').unwrap_or_default().0, further);
            }
            format!("{folder}/{rest}")
        }
    };
    format!("{scheme}://{authority}{path}").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_lead_where_a_browser_would_go() {
        let base = "https://me:word@hub.test/a/b/c?d".parse().unwrap();
        for (link, expected) in [
            ("/x?to=http://y", "https://me:word@hub.test/x?to=http://y"),
            ("x", "https://me:word@hub.test/a/b/x"),
            ("../x", "https://me:word@hub.test/a/x"),
            ("?page=2", "https://me:word@hub.test/a/b/c?page=2"),
            ("https://HUB.test:443/x", "https://me:word@hub.test/x"),
            ("http://hub.test/x", "http://hub.test/x"),
            ("//cdn.test/x", "https://cdn.test/x"),
        ] {
            assert_eq!(join(&base, link).unwrap().to_string(), expected);
        }
    }
}
