package integration

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
)

// loadedProxy is the real binary, before an upstream that counts whole requests.
type loadedProxy struct {
	*testing.T
	process  *harness.Process
	grpc     bool
	url      string
	client   *http.Client
	arrivals atomic.Int64
	// reply is what the upstream answers when it is asked for a large one.
	reply []byte
}

func startLoadedProxy(t *testing.T, grpc bool, parties string, flags ...string) *loadedProxy {
	p := &loadedProxy{T: t, grpc: grpc}
	p.reply = p.body(1_000_000)
	protocols := new(http.Protocols)
	protocols.SetHTTP1(!grpc)
	protocols.SetUnencryptedHTTP2(grpc)
	upstream := httptest.NewUnstartedServer(http.HandlerFunc(p.answer))
	upstream.Config.Protocols, upstream.Config.HTTP2 = protocols, &http.HTTP2Config{MaxConcurrentStreams: 1000}
	upstream.Start()
	t.Cleanup(upstream.Close)

	binding, origin := "http: POST "+shopv1.Payments_Charge_FullMethodName, upstream.URL
	if grpc {
		set, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{protodesc.ToFileDescriptorProto(shopv1.File_shop_v1_shop_proto)}})
		harness.Must(t, err)
		binding, origin = "grpc: "+shopv1.Payments_Charge_FullMethodName, strings.Replace(origin, "http", "grpc", 1)
		flags = append(flags, "--descriptors="+harness.File(t, "shop.binpb", string(set)))
	}
	step := fmt.Sprintf("workflow: shop\nsteps:\n  charge: {%s, %s, lease: 2m, run_timeout: 2m, attempt_timeout: 2m, budget: 5m}\n", parties, binding)
	ledger := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, step))
	p.process = harness.Start(t, harness.Binary(t), append([]string{
		"proxy", "--server=" + ledger.Addr, "--listen=" + harness.AnyPort, "--scope-header=none", "--upstream=" + origin, "--client-timeout=5m",
	}, flags...)...)
	p.url = "http://" + p.process.Await(`msg=serving listen=(\S+) `)[1] + shopv1.Payments_Charge_FullMethodName
	p.client = &http.Client{Transport: &http.Transport{Protocols: protocols, HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10}}}
	t.Cleanup(p.client.CloseIdleConnections)
	return p
}

// body is about size bytes of JSON, or a gRPC message.
func (p *loadedProxy) body(size int) []byte {
	text := strings.Repeat("x", size-16)
	if !p.grpc {
		return []byte(`{"customer":"` + text + `"}`)
	}
	message, err := proto.Marshal(&shopv1.ChargeRequest{RequestId: text})
	harness.Must(p, err)
	return append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
}

func (p *loadedProxy) answer(w http.ResponseWriter, r *http.Request) {
	size, err := io.Copy(io.Discard, r.Body)
	if err != nil || fmt.Sprint(size) != r.Header.Get("Size") {
		p.Errorf("the upstream got %d bytes of %s: %v", size, r.Header.Get("Size"), err)
	}
	p.arrivals.Add(1)
	w.Header().Set("Content-Type", r.Header.Get("Content-Type"))
	reply := p.reply
	if r.Header.Get("Reply") != "large" {
		reply = p.body(100)
	}
	_, _ = w.Write(reply)
	if p.grpc {
		w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
		_ = http.NewResponseController(w).Flush()
	}
}

// call sends a body of that size. Once the reply's headers have come, it calls wait before it reads on.
func (p *loadedProxy) call(key string, body io.Reader, size int, reply string, wait func()) error {
	req, err := http.NewRequestWithContext(p.Context(), http.MethodPost, p.url, body)
	if err != nil {
		return err
	}
	req.Header = http.Header{"Idempotency-Key": {key}, "Size": {fmt.Sprint(size)}, "Reply": {reply}, "Content-Type": {"application/json"}}
	if req.ContentLength = int64(size); p.grpc {
		req.Header.Set("Content-Type", "application/grpc")
	}
	resp, err := p.client.Do(req)
	if wait(); err != nil {
		return err
	}
	defer resp.Body.Close()
	want := len(p.reply)
	if reply != "large" {
		want = len(p.body(100))
	}
	got, err := io.Copy(io.Discard, resp.Body)
	if outcome := resp.Header.Get("Retryledger-Outcome") + resp.Trailer.Get("Retryledger-Outcome"); err != nil || outcome != "completed" || got != int64(want) {
		return fmt.Errorf("%s got status %d and %d bytes, with %v and %v: %w", key, resp.StatusCode, got, resp.Header, resp.Trailer, err)
	}
	return nil
}

func (p *loadedProxy) callSmall(key, reply string, wait func()) error {
	body := p.body(100)
	return p.call(key, bytes.NewReader(body), len(body), reply, wait)
}

// stall makes calls that each stop at their wait. It has a small request served once all have, and then lets them go on.
func (p *loadedProxy) stall(what string, calls int, call func(i int, wait func()) error) {
	p.Helper()
	var (
		group   errgroup.Group
		stalled sync.WaitGroup
	)
	resume := make(chan struct{})
	stalled.Add(calls)
	for i := range calls {
		arrive := sync.OnceFunc(stalled.Done)
		group.Go(func() error {
			defer arrive()
			return call(i, func() {
				arrive()
				<-resume
			})
		})
	}
	stalled.Wait()
	err := p.callSmall("beside "+what, "", func() {})
	close(resume)
	harness.Must(p, group.Wait())
	harness.Must(p, err)
	wantBoundedMemory(p.T, p.process, promisedBytes, fmt.Sprint(calls, " ", what))
}

// pause is an empty reader that waits.
type pause func()

func (wait pause) Read([]byte) (int, error) {
	wait()
	return 0, io.EOF
}

func (p *loadedProxy) stallUploads(calls int, body []byte) {
	last := len(body) - 1
	p.stall("uploads", calls, func(i int, wait func()) error {
		stalling := io.MultiReader(bytes.NewReader(body[:last]), pause(wait), bytes.NewReader(body[last:]))
		return p.call(fmt.Sprint("upload-", i), stalling, len(body), "", func() {})
	})
}

func TestProxyMemoryThroughStalledUploadsAndReplays(t *testing.T) {
	uploads, replays := 70, 70
	if *fullFloods {
		uploads, replays = 200, 500
	}
	for _, grpc := range []bool{false, true} {
		t.Run(fmt.Sprint("grpc=", grpc), func(t *testing.T) {
			p := startLoadedProxy(t, grpc, incomingParties, "--as=payments")
			p.stallUploads(uploads, p.body(4<<20))
			harness.Must(t, p.callSmall("k", "large", func() {}))
			p.stall("replays", replays, func(_ int, wait func()) error { return p.callSmall("k", "large", wait) })
			if got := p.arrivals.Load(); got != int64(uploads)+3 {
				t.Errorf("the upstream got %d requests, want the %d uploads, two small ones and one to replay", got, uploads)
			}
		})
	}
}
