//! Keeping this machine's folders out of reports, which get passed on.

/// `text` with each absolute path cut to its last name, as in `…/culvert`.
pub(super) fn shorten(text: &str) -> String {
    let (mut short, mut rest) = (String::new(), text);
    while let Some(start) = rest.find('/') {
        let (before, path) = rest.split_at(start);
        let length = path.find([' ', '\n', '"', '`', '\'']).unwrap_or(path.len());
        let (path, after) = path.split_at(length);
        short += before;
        let is_absolute = match path.starts_with("//") {
            true => short.ends_with("file:"),
            false => {
                let starts = [' ', '\n', '"', '`', '\'', '=', '(', '[', ',', ':'];
                short.is_empty() || short.ends_with(starts) || is_at_home(path)
            }
        };
        match path.trim_end_matches('/').rfind('/') {
            // A single name is as likely to be a URL's path, and tells nothing.
            Some(last @ 1..) if is_absolute => short.extend(["…", &path[last..]]),
            _ => short += path,
        }
        rest = after;
    }
    short + rest
}

fn is_at_home(path: &str) -> bool {
    path.starts_with("/home/") || path.starts_with("/root/")
}

/// The same for a study's file, where the `path` of a load is a URL's.
pub(super) fn shorten_study(text: &str) -> String {
    let mut parts = text.split("path:");
    let first = shorten(parts.next().unwrap_or_default());
    parts.fold(first, |short, part| {
        let (value, rest) = part.split_at(part.find([',', '\n']).unwrap_or(part.len()));
        match short.ends_with([' ', '{', ','])
            && !is_at_home(value.trim_start_matches([' ', '"', '\'']))
        {
            true => format!("{short}path:{value}{}", shorten(rest)),
            false => format!("{short}path:{}", shorten(part)),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_absolute_paths_are_cut() {
        assert_eq!(
            shorten("/opt/x/envoy version: a/1.4 --out=/home/me/out/ `/tmp/a/b.log`"),
            "…/envoy version: a/1.4 --out=…/out/ `…/b.log`"
        );
        assert_eq!(
            shorten_study(
                "-I/home/me/a unix:/run/me/b file:///srv/me/c d,/srv/me/e path: /home/me/f"
            ),
            "-I…/a unix:…/b file:…/c d,…/e path: …/f"
        );
        let kept = "GET /echo from http://host/a/b, 5 requests/s, in runs/a/b.json /";
        assert_eq!(shorten(kept), kept);
        assert_eq!(
            shorten_study(
                "{path: /a/b, data: /home/me/c}\nlog_path: /home/me/d\nfiles: [/home/me/e]"
            ),
            "{path: /a/b, data: …/c}\nlog_path: …/d\nfiles: […/e]"
        );
    }
}
