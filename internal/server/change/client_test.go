package change_test

import "testing"

func TestRequestWithAKeyAndAnIDFieldRunsOnceWhicheverSideNamesIt(t *testing.T) {
	for name, rules := range map[string][2]string{"to a name": {anyone, ""}, "to anyone": {"", anyone}} {
		t.Run(name, func(t *testing.T) {
			const step = overGRPC + "id_field: request_id;"
			w := newWorld(t, step+rules[0])
			w.record(w.deploy(w.current("charge")))
			w.mustCommand(file("charge", step+rules[1]), "apply", "-")
			w.wantNoRerun(w.deploy(w.current("charge")), true)
		})
	}
}

func TestSenderThatGainsANameAndAScopeRunsNoUnscopedIDAgain(t *testing.T) {
	w := newWorld(t, overGRPC+anyone)
	w.record(w.deploy(w.current("charge")))
	w.mustCommand(file("charge", overGRPC), "apply", "-")
	w.senderScope = "acme"
	w.wantNoRerun(w.deploy(w.current("charge")), true)
}

func TestReceiverWithAScopeRunsNoIDAgainThatItsSenderGaveAsAnOption(t *testing.T) {
	const step = overGRPC + "id_field: request_id;"
	w := newWorld(t, step)
	w.keyAsOption, w.receiverScope = true, "acme"
	w.record(w.deploy(w.current("charge")))
	w.mustCommand(file("charge", step+anyone), "apply", "-")
	w.wantNoRerun(w.deploy(w.current("charge")), true)
}

func TestReceiverThatHasNotHeardOfTheNewSenderRunsNoUnscopedIDAgain(t *testing.T) {
	w := newWorld(t, overGRPC)
	w.record(w.deploy(w.current("charge")))
	call := w.deployGRPC(nil, w.client("payments", "acme"), w.current("charge").GetGrpc())
	w.lagging.Store(true)
	w.mustCommand(file("charge", overGRPC+anyone), "apply", "-")
	w.wantNoRerun(call, true)
}

func TestWiderStepThatWouldTakeARespellingIsOnlyObserved(t *testing.T) {
	w := newWorld(t, overHTTP+anyone+"http: POST /charges/eu")
	deploy := func() caller { return w.deployHTTP(nil, w.client("payments", ""), "POST /charges/eu.json") }
	w.record(deploy())
	const wider = overHTTP + anyone + "http: POST /charges/{region};"
	w.wantRefusal("other", file("other", wider), takenOver)
	w.mustCommand(file("other", wider+"mode: observe"), "apply", "-")
	w.wantRefusal("other", file("other", wider), takenOver)
	w.wantNoRerun(deploy(), false)
	w.mustCommand(file("other", wider), "apply", "-", "--allow-rerun")
	w.wantRerun(deploy())
}
