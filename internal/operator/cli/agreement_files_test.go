package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

// depotStep is an agreement file with one step of the workflow depot.
func depotStep(name string) string {
	return fmt.Sprintf("workflow: depot\nsteps:\n  %s: {sender: \"*\", receiver: depot, http: POST /%[1]s}\n", name)
}

// scratchTree writes files by their paths. A text of "-> TARGET" makes a link, and a path that ends in a slash a folder.
func scratchTree(t *testing.T, files map[string]string) string {
	t.Helper()
	root := t.TempDir()
	for name, text := range files {
		path := filepath.Join(root, name)
		err := os.MkdirAll(filepath.Dir(root+"/"+name), 0o700)
		if target, isLink := strings.CutPrefix(text, "-> "); err == nil && isLink {
			err = os.Symlink(target, path)
		} else if err == nil && !strings.HasSuffix(name, "/") {
			err = os.WriteFile(path, []byte(text), 0o600)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestAgreementsAreFoundInFilesListsAndFolders(t *testing.T) {
	t.Chdir(scratchTree(t, map[string]string{
		"a.yaml": depotStep("a"), "b.yaml": depotStep("b"), "c,d.yaml": depotStep("cd"), `e"f.yaml`: depotStep("ef"), "g,h/a.yaml": depotStep("gh"),
		"tree/z.YML": depotStep("z"), "tree/sub/y.json": `{"workflow": "depot", "steps": {"y": {"sender": "*", "receiver": "depot", "function": true}}}`,
		"tree/sub/loop": "-> ..", "tree/README.md": "#", "tree/z.YML~": "{", "tree/._z.YML": "\x00", "tree/.#z.yml": "-> gone", "tree/.git/x.json": "{", "tree/none/": "",
		"map/..old/m.yaml": depotStep("stale"), "map/..new/m.yaml": depotStep("m"), "map/..new/sub/n.yaml": depotStep("n"),
		"map/..data": "-> ..new", "map/m.yaml": "-> ..data/m.yaml", "map/sub": "-> ..data/sub",
		".dotted/a.yaml": depotStep("dotted"), "empty/": "", "unmounted/..data/": "", "dangling/a.yaml": "-> ..data/a.yaml",
		"twice/a.yaml": depotStep("a"), "twice/b.yaml": depotStep("a"), "bad/a.yaml": "", "bad/b.yaml": "kind: Kustomization\n",
		"clash.yaml": strings.Replace(depotStep("a"), "  a:", "  other:", 1),
	}))
	for values, want := range map[string]string{
		"a.yaml,b.yaml": "a b", "a.yaml, b.yaml": "a b", "a.yaml|b.yaml": "a b", "": "",
		"c,d.yaml": "cd", `"c,d.yaml",a.yaml`: "cd a", `e"f.yaml`: "ef", "g,h": "gh",
		"tree": "y z", "tree/z.YML|tree/|./tree": "z y", "map,a.yaml": "m n a", ".dotted": "dotted",
	} {
		files, err := readAgreementsFlag(strings.Split(values, "|"))
		var got []string
		for _, a := range files.agreements {
			got = append(got, strings.TrimPrefix(a.GetStep(), "depot/"))
		}
		if err != nil || !slices.Equal(got, strings.Fields(want)) || len(files.texts) != len(got) {
			t.Errorf("%s: got %v in %d files, %v; want %s", values, got, len(files.texts), err, want)
		}
	}
	for value, want := range map[string][]string{
		"a.yaml,x.yaml":     {`"a.yaml,x.yaml" is neither a path nor a list`, "x.yaml: no such file"},
		"x.yaml":            {"open x.yaml"},
		"a.yaml,empty":      {"the folder empty holds no .yaml"},
		"unmounted":         {"the folder unmounted holds no .yaml"},
		"dangling":          {"dangling/a.yaml: no such file"},
		"twice":             {"step depot/a is in both twice/a.yaml and twice/b.yaml"},
		"bad":               {"bad/a.yaml: the file is empty", `bad/b.yaml:1: unknown field "kind"`},
		"a.yaml,clash.yaml": {"clash.yaml: step depot/other", "depot/a"},
	} {
		files, err := readAgreementsFlag([]string{value})
		printed{t, exitFailure, "", fmt.Sprint(err, files.conflicts())}.want(exitFailure, want...)
	}
}

func TestServeAndProxyTakeAPathWithAComma(t *testing.T) {
	t.Parallel()
	root := scratchTree(t, map[string]string{"a,b.yaml": depotStep("ab"), "c,d/e.yaml": depotStep("e")})
	flags := []string{"--agreements", root + "/a,b.yaml", "--agreements", root + "/c,d"}
	f := &fixture{t: t, address: serveLine(t, append(flags, "--listen", "127.0.0.1:0", "--http", "off", "--log-format", "json", "--db", root+"/f,g.db")...).GRPC}
	f.run("steps").want(exitOK, "depot/ab 1", "depot/e 1")

	f = newFixture(t)
	listen, _, _ := f.runProxy(append(flags, "--upstream", countingUpstream(t), "--as", "depot", "--scope-header", "none")...)
	for _, path := range []string{"/ab", "/e"} {
		if got := f.throughProxy("POST", listen+path, "x"); strings.Contains(got, "effect") {
			t.Errorf("%s, which only a file enforces, got %q", path, got)
		}
	}
}

func TestServeStartsWithTheFileOfAStepWhoseRouteAnotherHasTaken(t *testing.T) {
	t.Parallel()
	root := scratchTree(t, map[string]string{"old.yaml": depotStep("a"), "new.yaml": strings.Replace(depotStep("a"), "  a:", "  other:", 1)})
	serve := func(agreements string) *fixture {
		flags := []string{"--agreements", agreements, "--listen", "127.0.0.1:0", "--http", "off", "--log-format", "json", "--db", root + "/ledger.db"}
		return &fixture{t: t, address: serveLine(t, flags...).GRPC}
	}
	f := serve(root + "/old.yaml")
	f.run("apply", root, "--check").want(exitFailure, "old.yaml: step depot/a", "overlaps")
	f.run("proxy", "--listen=127.0.0.1:0", "--upstream", countingUpstream(t), "--as=depot", "--scope-header=none", "--agreements", root).want(exitFailure, "overlaps")
	f.run("steps", "retire", "depot/a").want(exitOK)
	f.run("apply", root+"/new.yaml").want(exitOK)
	serve(root).run("steps").want(exitOK, "depot/other 1")
}

func TestApplyStoresSeveralFilesWholeOrNotAtAll(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	root := scratchTree(t, map[string]string{"a.yaml": depotStep("a"), "shop.yaml": revisedAgreements})
	f.run("apply").want(exitWrongCall, "missing FILE or FOLDER")
	f.pipe(depotStep("a"), "apply", root, "-").want(exitFailure, "nothing was stored", "a.yaml and stdin")
	// Only the server knows that a step has this route.
	f.pipe("workflow: new\nsteps:\n  order: {sender: \"*\", receiver: orders, http: POST /orders}\n", "apply", root+"/a.yaml", "-").want(exitFailure, "shop/order")
	f.wantRevision("depot/a", 0)
	f.wantRevision("shop/charge", 1)

	f.pipe(depotStep("b"), "apply", root, "-").want(exitOK, "Stored 4 revisions.")
	f.wantRevision("depot/a", 1)
	f.wantRevision("shop/charge", 2)
}

func TestCheckTellsOfDriftAndChangesNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	same, revised := scratchFile(t, "same.yaml", shopAgreements), scratchFile(t, "revised.yaml", revisedAgreements)
	planned := f.run("apply", revised, "--dry-run").want(exitOK).stdout
	f.orders(pb.Outcome_OUTCOME_COMPLETED, orderKey("", "a"))
	f.run("steps", "pause", "shop/charge").want(exitOK)
	f.run("apply", same, "--check").want(exitOK, "No drift.").without("?")
	f.run("steps", "retire", "shop/authorize").want(exitOK)
	f.run("token", "create", "oncall", "--role", "operator").want(exitOK)

	f.run("apply", revised, "--check").want(exitFindings, "max_attempts: 3 -> 5", "retired: true -> false", "+ shop/refund: new", "= shop/order", "Drift in 3 steps.")
	if got := f.run("apply", revised, "--check").stdout; !strings.Contains(got, planned[strings.Index(planned, "+ shop/refund"):strings.Index(planned, "\nDry run")]) {
		t.Errorf("the check says\n%s\nand a dry run\n%s", got, planned)
	}
	f.run("apply", revised, "--check", "--json").want(exitFindings, `"changed": true`).without("Drift")
	const order = "workflow: shop\nsteps:\n  order: {sender: \"*\", receiver: orders, http: POST /orders%s}\n"
	f.pipe(fmt.Sprintf(order, ""), "apply", "-", "--check").want(exitOK, "? shop/charge: on the server, but in none").without("shop/authorize")
	// An apply of this would be refused, as it could run an ID again.
	f.pipe(fmt.Sprintf(order, ", id_header: Order-Id"), "apply", "-", "--check").want(exitFindings, "id_header: (not set) -> order-id")
	f.run("apply", t.TempDir(), "--check").want(exitFailure, "holds no .yaml")
	f.wantRevision("shop/refund", 0)
	f.wantRevision("shop/order", 1)
}

func TestCheckDoesNotPassAStepOfANewerRelease(t *testing.T) {
	t.Parallel()
	given, err := registry.Parse("a.yaml", []byte(depotStep("a")))
	if err != nil {
		t.Fatal(err)
	}
	stored := proto.CloneOf(given[0])
	stored.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	if _, err := compareStep(stored, given[0]); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("got %v", err)
	}
}
