//! Which endpoint receives a request while all are healthy.

use serde_json::json;

use super::{PoolFixture, create_agent, format_pool_config, read_endpoint_metric, send_step};
use crate::support::agent::build_system_prompt;
use crate::support::{CHAT_PATH, MockResponse, Proxy, RESPONSES_PATH, build_request, wait_until};

#[test]
fn conversations_spread_evenly_and_stay_despite_a_clock_and_a_restart() {
    let mut pool = PoolFixture::start(3);
    let mut agents = vec![create_agent(); 9];
    let mut route_round = |pool: &PoolFixture, minute: u32| -> Vec<usize> {
        let system = json!(format!("Current time: 2027-01-06T09:{minute:02}:00Z\n\n{}", build_system_prompt()));
        agents.iter_mut().for_each(|agent| agent.system = system.clone());
        agents.iter_mut().map(|agent| pool.route_step(agent)).collect()
    };
    let expected = route_round(&pool, 0);
    assert_eq!(pool.count_requests(), [3, 3, 3]);
    assert_eq!(route_round(&pool, 1), expected);
    pool.proxy.restart();
    assert_eq!(route_round(&pool, 2), expected);
}

#[test]
fn process_that_shares_the_store_selects_the_same_endpoint() {
    let pool = PoolFixture::start(4);
    let reversed_config = format_pool_config(pool.endpoints.iter().rev());
    let data_directory = pool.proxy.data_dir().display().to_string();
    let replica = Proxy::launch().config(&reversed_config).args(["--data-dir", &data_directory]).start();
    for _ in 0..6 {
        let mut agent = create_agent();
        let expected = pool.route_step(&mut agent);
        assert_eq!(pool.find_receiver(|| drop(send_step(&replica, &mut agent))), expected);
    }
}

#[test]
fn reload_moves_only_the_conversations_of_a_removed_endpoint() {
    let pool = PoolFixture::start(4);
    let serve_endpoints = |range: std::ops::Range<usize>| {
        pool.proxy.launch.write_file("refrain.toml", &format_pool_config(&pool.endpoints[range]));
        pool.proxy.reload();
    };
    serve_endpoints(0..3);
    let mut agents = vec![create_agent(); 6];
    let previous_indexes: Vec<_> = agents.iter_mut().map(|agent| pool.route_step(agent)).collect();
    serve_endpoints(1..4);
    for (agent, previous_index) in agents.iter_mut().zip(previous_indexes) {
        let mut cause = None;
        let index =
            pool.find_receiver(|| cause = send_step(&pool.proxy, agent).header("x-refrain-break").map(String::from));
        assert_eq!(index == previous_index, previous_index != 0);
        // The cause would be `model-changed` if the account had changed.
        assert_eq!(cause.as_deref(), (previous_index == 0).then_some("endpoint-changed"));
    }
}

#[test]
fn conversation_leaves_an_overloaded_endpoint() {
    let (pool, mut agent) = (PoolFixture::start(2), create_agent());
    let index = pool.route_step(&mut agent);
    let (endpoint, mut streams) = (&pool.endpoints[index], Vec::new());
    for branch_number in 0..8 {
        let (mut branch, writer) = (agent.clone(), endpoint.enqueue_stream());
        branch.fields["stream"] = true.into();
        branch.add_user_message(&format!("Start task {branch_number}."));
        writer.write_text_delta("Working");
        streams.push((branch.build_request(&pool.proxy).open(), writer));
    }
    let count_open = || read_endpoint_metric(&pool.proxy, "open_requests", &endpoint.url());
    assert_eq!(count_open(), 8.0);
    assert_eq!(pool.route_step(&mut agent), 1 - index);
    drop(streams);
    wait_until("the cancelled requests to be released", || count_open() == 0.0);
}

#[test]
fn stored_response_is_fetched_and_continued_at_its_endpoint() {
    let pool = PoolFixture::start_with(3, |launch| launch.args(["--mode", "observe"]));
    for (index, endpoint) in pool.endpoints.iter().enumerate() {
        endpoint.set_default_handler(move |_| {
            let message =
                json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]});
            let id = format!("resp_{index}_{}", uuid::Uuid::new_v4().simple());
            MockResponse::json(
                200,
                &json!({"id": id, "object": "response", "status": "completed", "output": [message]}),
            )
        });
    }
    let post = |body: serde_json::Value| pool.proxy.post(RESPONSES_PATH).json(&body).send();
    for number in 0..3 {
        let first = post(json!({"model": "m", "input": format!("Start task {number}.")})).assert_ok().json();
        let id = first["id"].as_str().unwrap();
        let index: usize = id[5..6].parse().unwrap();
        let fetched = pool.proxy.get(&format!("{RESPONSES_PATH}/{id}")).send().assert_ok().json();
        assert_eq!(fetched["id"].as_str().unwrap()[..6], id[..6]);

        let next = json!({"model": "m", "input": "Continue.", "previous_response_id": id});
        pool.endpoints[index].enqueue(MockResponse::error(503, "Busy."));
        assert_eq!(pool.find_receiver(|| drop(post(next.clone()).assert_error(503, "Busy."))), index);
        assert_eq!(pool.find_receiver(|| drop(post(next).assert_ok())), index);
    }
}

#[test]
fn uploads_and_the_requests_that_name_them_use_the_first_endpoint() {
    let pool = PoolFixture::start(3);
    for number in 0..3 {
        let mut request = build_request("");
        request["messages"][0]["content"] = json!([{"type": "file", "file": {"file_id": format!("file-{number}")}}]);
        pool.proxy.post("/v1/files").body("data").send().assert_ok();
        pool.proxy.post(CHAT_PATH).json(&request).send().assert_ok();
    }
    assert_eq!(pool.count_requests(), [6, 0, 0]);
}

#[test]
fn new_conversation_goes_where_its_system_prompt_is_cached() {
    let pool = PoolFixture::start(3);
    let route_application = |number: usize| {
        let mut agent = create_agent();
        agent.tools.clear();
        agent.system = json!(format!("Application {number} follows its own rules.\n").repeat(200));
        pool.route_step(&mut agent)
    };
    let expected: Vec<_> = (0..6).map(route_application).collect();
    for number in [5, 5, 2, 0, 3, 3, 1, 4] {
        assert_eq!(route_application(number), expected[number], "application {number}");
    }
}

#[test]
fn new_conversation_goes_where_its_relocated_system_prompt_is_cached() {
    let pool = PoolFixture::start(2);
    let route_application = |number: usize| {
        let rules: String =
            (0..80).map(|rule| format!("Application {number} must follow rule {rule} exactly.\n")).collect();
        let mut agent = create_agent();
        agent.tools.clear();
        agent.system = json!(format!("Request id: {}\n\n{rules}", uuid::Uuid::new_v4()));
        pool.route_step(&mut agent)
    };
    // A template is learned from three variants, wherever they go.
    for number in [0, 1, 0, 1, 0, 1] {
        route_application(number);
    }
    let expected = [0, 1].map(route_application);
    for number in [1, 1, 0, 1, 0, 0] {
        assert_eq!(route_application(number), expected[number], "application {number}");
    }
}

#[test]
fn frequent_prefix_does_not_displace_the_location_of_a_rare_one() {
    let pool = PoolFixture::start(2);
    let route_application = |number: usize| {
        let mut agent = create_agent();
        agent.tools.clear();
        agent.system = json!(format!("Application {number} follows its own rules.\n").repeat(100));
        pool.route_step(&mut agent)
    };
    let expected: Vec<_> = (0..8).map(route_application).collect();
    // The index holds 256 prompts. Two applications keep the load even.
    for number in 0..300 {
        route_application(8 + number % 2);
    }
    for number in [7, 1, 2, 4, 0, 3, 5, 6] {
        assert_eq!(route_application(number), expected[number], "application {number}");
    }
}

#[test]
fn conversations_spread_evenly_if_a_stateless_request_precedes_each() {
    let (pool, mut conversation_counts) = (PoolFixture::start(2), [0; 2]);
    for number in 0..10 {
        pool.proxy.post("/v1/embeddings").json(&json!({"model": "m", "input": "text"})).send().assert_ok();
        let request = build_request(&format!("{number}: a question that is cached nowhere."));
        conversation_counts[pool.find_receiver(|| drop(pool.proxy.send_chat(&request).assert_ok()))] += 1;
    }
    assert!(conversation_counts.iter().all(|&count| count >= 3), "{conversation_counts:?}");
}
