//! Search in message text, in the pages and through `/api/search`.

use fantoccini::key::Key;
use serde_json::{Value, json};

use super::{Demo, start_proxy};
use crate::support::browser::Browser;
use crate::support::postgres::Postgres;
use crate::support::{MockResponse, MockUpstream, Proxy, build_request, wait_until};

/// The number of latest sessions that the indexer defers.
const DEFERRED_SESSION_COUNT: u64 = 32;

fn search(proxy: &Proxy, parameters: &str) -> Value {
    proxy.get_admin(&format!("/api/search?query={parameters}")).send().assert_ok().json()
}

/// Follows `next` to the end of the search, and returns the titles of all matching sessions.
fn list_matching_titles(proxy: &Proxy, parameters: &str) -> Vec<String> {
    let (mut titles, mut result) = (Vec::new(), search(proxy, parameters));
    loop {
        titles.extend(
            result["sessions"].as_array().unwrap().iter().map(|session| session["title"].as_str().unwrap().to_owned()),
        );
        let Some(cursor) = result["next"].as_str() else { return titles };
        result = search(proxy, &format!("{parameters}&cursor={cursor}"));
    }
}

/// Stores enough sessions that the earlier ones are indexed, and waits for the index.
fn add_sessions_and_wait_for_index(proxy: &Proxy) {
    for index in 0..DEFERRED_SESSION_COUNT + 4 {
        proxy.send_chat(&build_request(&format!("Filler {index}"))).assert_ok();
    }
    wait_until("the search index", || search(proxy, "zeppelin")["scanned"] == DEFERRED_SESSION_COUNT);
}

#[test]
fn pruned_text_is_found_and_shown_as_it_was_sent() {
    let Some(browser) = Browser::start() else { return };
    let (upstream, proxy) = start_proxy();
    let mut messages = vec![json!({"role": "user", "content": "Audit the warehouse."})];
    for (step, result) in ["The pallet of saffron is in aisle 9 <b>.", "Nothing else.", ""].into_iter().enumerate() {
        let call = json!({"id": format!("call_h3Zq81LkPw0aT5v{step}"), "type": "function", "function": {"name": "read", "arguments": "{}"}});
        let reply = json!({"role": "assistant", "content": null, "tool_calls": [call]});
        upstream.enqueue(MockResponse::chat_message(&reply));
        if step == 2 {
            messages[2]["content"] = json!("[Old tool result content cleared]");
        }
        proxy.send_chat(&json!({"model": "test-model", "messages": messages})).assert_ok();
        messages.extend([reply, json!({"role": "tool", "tool_call_id": call["id"], "content": result})]);
    }
    proxy.send_chat(&build_request("Where is the saffron from?")).assert_ok();

    browser.open(&proxy.format_login_url("/sessions?q=SAFF"));
    assert_eq!(browser.get_texts("#results h3 > :first-child"), ["Where is the saffron from?", "Audit the warehouse."]);
    browser.save_screenshot("search");
    browser.open(&proxy.format_login_url("/sessions?q=saffron+warehouse"));
    assert_eq!(browser.get_texts("#results mark"), ["saffron", "warehouse"]);
    browser.click_and_wait("#results h3 a");
    browser.click("input[name=q]");
    browser.send_keys(&format!("aisle pallet{}", &*Key::Enter));
    browser.wait_for_text("h2", "1 matching message");
    assert_eq!(browser.get_texts(".matches p"), ["The pallet of saffron is in aisle 9 <b>."]);
    browser.save_screenshot("session-search");
    browser.click_and_wait(".matches a");
    browser.assert_contains("li:target details[open]", "The pallet of saffron");
    browser.assert_contains(".notice", "request #2");
}

#[test]
fn every_match_in_a_compacted_session_links_to_its_text() {
    let Some(browser) = Browser::start() else { return };
    let (_demo, url) = Demo::start();
    let base_url = url.trim_end_matches('/');
    browser.open(&url);
    browser.save_screenshot("overview");
    browser.open(&format!("{base_url}/sessions/last"));
    browser.save_screenshot("timeline");
    browser.open(&format!("{base_url}/sessions/last/search?q=cent"));
    let links = browser.evaluate("[...document.querySelectorAll('.matches a')].map(it => it.getAttribute('href'))");
    let mut notices = String::new();
    for link in links.as_array().unwrap() {
        browser.open(&format!("{base_url}{}", link.as_str().unwrap()));
        browser.assert_contains("li:target", "cent");
        notices.extend(browser.get_texts(".notice"));
    }
    assert!(notices.contains("This is a summary"), "{notices}");
}

#[test]
fn every_store_finds_indexed_and_later_text_but_no_deleted_text() {
    let (upstream, postgres) = (MockUpstream::start(), Postgres::create_schema());
    upstream.set_default_handler(|_| {
        MockResponse::chat(&format!("The receipt is {}, and it is final.", uuid::Uuid::new_v4()))
    });
    for store_url in
        [None, Some("memory".to_owned())].into_iter().chain(postgres.iter().map(|postgres| Some(postgres.url())))
    {
        let store_args = store_url.into_iter().flat_map(|url| ["--store".to_owned(), url]);
        let proxy = Proxy::with_upstream(&upstream.url()).args(store_args).start();
        let mut body = build_request("Ship quinces");
        let response = proxy.send_chat(&body).assert_ok();
        proxy.send_chat(&build_request("请求已经完成 quinces")).assert_ok();
        add_sessions_and_wait_for_index(&proxy);
        assert_eq!(list_matching_titles(&proxy, "QUINCE&limit=1"), ["请求已经完成 quinces", "Ship quinces"]);
        assert_eq!(list_matching_titles(&proxy, "%E5%B7%B2%E7%BB%8F"), ["请求已经完成 quinces"]);
        assert_eq!(list_matching_titles(&proxy, "receipt&limit=7").len(), 38);

        let new_messages =
            [response.json()["choices"][0]["message"].clone(), json!({"role": "user", "content": "And medlars."})];
        body["messages"].as_array_mut().unwrap().extend(new_messages);
        proxy.send_chat(&body).assert_ok();
        assert_eq!(list_matching_titles(&proxy, "medlars+quinces"), ["Ship quinces"]);
        let ranking = proxy.get_admin("/sessions?sort=loss&q=ship").send().assert_ok().text();
        assert!(ranking.contains(&format!("id=\"s-{}\"", response.header("x-refrain-session").unwrap())));

        proxy.call_admin(http::Method::DELETE, "/api/sessions/last").send().assert_ok();
        assert_eq!(list_matching_titles(&proxy, "medlars"), [""; 0]);
        assert_eq!(list_matching_titles(&proxy, "quinces"), ["请求已经完成 quinces"]);
        proxy.get_admin("/api/search?query=+").send().assert_error(400, "1 to 32 words");
    }
}

#[test]
fn a_session_of_format_1_is_indexed_and_its_deletion_erases_its_filter() {
    let upstream = MockUpstream::start();
    upstream.set_default_handler(|_| MockResponse::chat("Noted."));
    let launch = Proxy::with_upstream(&upstream.url()).args(["--retention-days", "36500"]);
    let database_path = launch.path("data/refrain.db");
    std::fs::create_dir(launch.path("data")).unwrap();
    std::fs::write(&database_path, zstd::decode_all(&include_bytes!("../../store/format-1.db.zst")[..]).unwrap())
        .unwrap();
    let proxy = launch.start();
    let session = proxy.get_admin("/api/sessions").send().json()[0].clone();
    let (id, title) = (session["id"].as_str().unwrap(), session["title"].as_str().unwrap());
    let word = title.split(|character: char| !character.is_ascii_alphabetic()).max_by_key(|word| word.len()).unwrap();
    assert_eq!(list_matching_titles(&proxy, word), [title]);

    add_sessions_and_wait_for_index(&proxy);
    assert_eq!(list_matching_titles(&proxy, word), [title]);
    let connection = rusqlite::Connection::open(&database_path).unwrap();
    let select_sql = "SELECT bits FROM search_filters WHERE session = unhex(?1, '-')";
    let filter: Vec<u8> = connection.query_row(select_sql, [id], |row| row.get(0)).unwrap();
    drop(connection);
    let is_filter_on_disk = || {
        let files =
            ["data/refrain.db", "data/refrain.db-wal"].map(|name| std::fs::read(proxy.launch.path(name)).unwrap());
        files.iter().any(|bytes| memchr::memmem::find(bytes, &filter[..32]).is_some())
    };
    assert!(is_filter_on_disk());
    proxy.run(["sessions", "delete", id]).assert_success();
    assert!(!is_filter_on_disk());
    assert_eq!(list_matching_titles(&proxy, word), [""; 0]);
}
