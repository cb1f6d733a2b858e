package httpguard

import (
	"net/http"
	"net/url"
	"reflect"
	"runtime"
	"sync"
	"weak"

	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

// generatedIDs remembers the ID that was generated for a request that did not
// succeed, for as long as the request is in memory. A retrier around the
// transport marks its resends in no way, but it sends the same request or a
// shallow copy, which then reaches the same operation and not a new one.
type generatedIDs struct{ ids sync.Map }

// requestIdentity is what a request shares with its shallow copies.
type requestIdentity struct {
	url     weak.Pointer[url.URL]
	header  uintptr
	payload string
}

func identityOf(req *http.Request, digest fingerprint.Digest) requestIdentity {
	return requestIdentity{weak.Make(req.URL), reflect.ValueOf(req.Header).Pointer(), string(digest.Sum)}
}

// recall is the ID that req had last time, or nil.
func (g *generatedIDs) recall(req *http.Request, digest fingerprint.Digest) *string {
	if id, ok := g.ids.Load(identityOf(req, digest)); ok {
		return new(id.(string))
	}
	return nil
}

// note takes the end of a call. After a success, sending req again is a new call.
func (g *generatedIDs) note(req *http.Request, digest fingerprint.Digest, c guard.Conclusion, succeeded bool) {
	identity := identityOf(req, digest)
	if c.Key == nil {
		return
	}
	if succeeded {
		g.ids.Delete(identity)
	} else if _, known := g.ids.Swap(identity, c.Key.GetId()); !known {
		runtime.AddCleanup(req.URL, func(identity requestIdentity) { g.ids.Delete(identity) }, identity)
	}
}
