package fingerprint_test

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

const (
	jsonType = "application/json"
	formType = "application/x-www-form-urlencoded"
)

// post is a request. Its further headers are given as names and values in turn.
func post(contentType, body string, headers ...string) fingerprint.HTTP {
	headers = append(headers, "content-type", contentType)
	return fingerprint.HTTP{Method: "POST", Target: "/charges", Body: body, Header: func(name string) (values []string) {
		for i := 0; i < len(headers); i += 2 {
			if headers[i] == name {
				values = append(values, headers[i+1])
			}
		}
		return values
	}}
}

func samePost(a, b fingerprint.HTTP, ignore ...string) bool {
	step := &pb.Agreement{IgnoreFields: ignore}
	return same(a.Digest(step), b.Digest(step))
}

// upload is a multipart form. Its fields are given as names and values in turn.
func upload(boundary string, fields ...string) fingerprint.HTTP {
	var body strings.Builder
	for i := 0; i < len(fields); i += 2 {
		fmt.Fprintf(&body, "--%s\r\nContent-Disposition: form-data; name=%q\r\n\r\n%s\r\n", boundary, fields[i], fields[i+1])
	}
	return post("multipart/form-data; boundary="+boundary, body.String()+"--"+boundary+"--\r\n")
}

func replacing(r fingerprint.HTTP, old, with string) fingerprint.HTTP {
	return post(strings.ReplaceAll(r.Header("content-type")[0], old, with), strings.ReplaceAll(r.Body, old, with))
}

func TestBodiesAreTheSameOnlyIfNobodyCouldReadThemOtherwise(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		kind, a, b string
		same       bool
	}{
		{jsonType, `{"a":1,"b":{"c":[],"d":{}}}`, "\n{ \"b\": {\"d\": { }, \"c\": [ ]},\t\"a\": 1 }\r\n", true},
		{jsonType, `{"é":"😀/\n"}`, `{"\u00E9":"\ud83d\ude00\/\u000a"}`, true},
		{jsonType, `{"a":1,"A":2,"b":3}`, `{"b":3,"a":1,"A":2}`, true},
		{"application/vnd.api+JSON; charset=UTF-8", `{"a":1,"b":2}`, `{"b":2,"a":1}`, true},
		{jsonType, `[1,2]`, `[2,1]`, false},
		{jsonType, `[1,2]`, `[12]`, false},
		{jsonType, `[1]`, `[1.0]`, false},
		{jsonType, `[100]`, `[1e2]`, false},
		{jsonType, `[0]`, `[-0]`, false},
		{jsonType, `[1]`, `["1"]`, false},
		{jsonType, `[9007199254740992]`, `[9007199254740993]`, false},
		{jsonType, `{"a":null}`, `{}`, false},
		{jsonType, `["a b"]`, `["a  b"]`, false},
		{jsonType, `["a","b"]`, `["a\",\"b"]`, false},
		{jsonType, `["\\n"]`, `["\n"]`, false},
		{jsonType, `["\u00e9"]`, `["e\u0301"]`, false},
		{jsonType, `{"a":1,"a":2}`, `{"a":2}`, false},
		{jsonType, `{"a":1,"a":2}`, `{"a":1, "a":2}`, false},
		{jsonType, `{"a":1,"\u0061":2}`, `{"\u0061":2,"a":1}`, false},
		{jsonType, `{"amount":1,"Amount":2}`, `{"Amount":2,"amount":1}`, false},
		{jsonType, `{"sku":1,"ſ\u212au":2}`, `{"ſ\u212au":2,"sku":1}`, false},
		{jsonType, `["\ud800"]`, `["\ud801"]`, false},
		{jsonType, `["\ud800"]`, `["\ufffd"]`, false},
		{jsonType, `["\ud800\u0041"]`, `["\ufffd"]`, false},
		{jsonType, `{"\udc00":1}`, `{"\udc01":1}`, false},
		{jsonType, "[\"\xff\"]", "[ \"\xff\"]", false},
		{jsonType, `{}`, `{}{}`, false},
		{jsonType, `{}`, "\ufeff{}", false},
		{jsonType, ``, ` `, false},
		{jsonType + "; charset=shift_jis", `{"a":1,"b":2}`, `{"b":2,"a":1}`, false},
		{"text/plain", `{"a":1,"b":2}`, `{"b":2,"a":1}`, false},
		{"", `a=1&b=2`, `b=2&a=1`, false},

		{formType, `a=1&b=x+y&m[k]=1&m[j]=2`, `m%5Bj%5D=2&b=x%20y&m[k]=1&a=%31&`, true},
		{formType, `t=1&a=0&t=2`, `a=0&t=1&t=2`, true},
		{formType, `i[][a]=1&i[][b]=2&z=1`, `z=1&i[][a]=1&i[][b]=2`, true},
		{formType, `t=1&t=2`, `t=2&t=1`, false},
		{formType, `t=1&T=2`, `T=2&t=1`, false},
		{formType, `i[][a]=1&i[][b]=2&i[][a]=3`, `i[][a]=1&i[][a]=3&i[][b]=2`, false},
		{formType, `i[]=1&i[5]=2`, `i[5]=2&i[]=1`, false},
		{formType, `a=1&a0=1&a[b]=2`, `a[b]=2&a0=1&a=1`, false},
		{formType, `a`, `a=`, false},
		{formType, `a=1%2B1`, `a=1+1`, false},
		{formType, `a=1%26b=2`, `a=1&b=2`, false},
		{formType, `a=1;b=2`, `a=1%3Bb=2`, false},
		{formType, `a=%zz&b=1`, `b=1&a=%zz`, false},
		{formType, `a=%ff`, `a=%fe`, false},
		{formType, `%ff=1&%fe=2`, `%fe=2&%ff=1`, false},
		{formType + "; charset=ISO-8859-1", `a=J%F6rg&b=1`, `b=1&a=J%f6rg`, true},
		// curl and urllib label anything a form. These are the amounts 43 and 32 in protobuf, and two lines of text.
		{formType, "\x08+", "\x08 ", false},
		{formType, "acct-1,+100", "acct-1, 100", false},
		{formType, `{"to":"a+b"}`, `{"to":"a b"}`, false},
		{formType, `<to>a+b</to>`, `<to>a b</to>`, false},
	} {
		if got := samePost(post(c.kind, c.a), post(c.kind, c.b)); got != c.same {
			t.Errorf("%s: %q and %q: same is %t", c.kind, c.a, c.b, got)
		}
	}
}

func TestHeadersThatChangeTheMeaningKeepSpellingsApart(t *testing.T) {
	t.Parallel()
	const a, b = `{"b":2,"a":1}`, `{"a":1,"b":2}`
	for name, other := range map[string]fingerprint.HTTP{
		"another type":  post("application/merge-patch+json", b),
		"no JSON type":  post("text/plain", b),
		"a parameter":   post(jsonType+"; version=2", b),
		"a charset":     post(jsonType+"; charset=utf-16", b),
		"a broken type": post(jsonType+"; charset", b),
		"two types":     post(jsonType, b, "content-type", jsonType),
		"an encoding":   post(jsonType, b, "content-encoding", "br"),
	} {
		if samePost(post(jsonType, a), other) || !samePost(post(jsonType, b), other) {
			t.Errorf("with %s, anything but the bytes is compared", name)
		}
	}
	if !samePost(post(jsonType, a), post(jsonType+"; charset=utf-8", b, "content-encoding", "identity")) {
		t.Error("stating the defaults makes another request")
	}
}

func TestUploadsAreTheSameWhateverTheirBoundary(t *testing.T) {
	t.Parallel()
	first, second := upload("one", "a", "1", "file", "\xff\r\n--"), upload("two", "a", "1", "file", "\xff\r\n--")
	mixed := func(r fingerprint.HTTP) fingerprint.HTTP {
		return replacing(r, "multipart/form-data", "multipart/mixed")
	}
	latin := func(r fingerprint.HTTP) fingerprint.HTTP {
		return replacing(r, "; boundary", "; charset=ISO-8859-1; boundary")
	}
	for name, c := range map[string]struct {
		a, b fingerprint.HTTP
		same bool
	}{
		"another boundary":           {first, second, true},
		"another order":              {first, upload("two", "file", "\xff\r\n--", "a", "1"), true},
		"no last line's end":         {first, replacing(second, "two--\r\n", "two--"), true},
		"no form":                    {mixed(first), mixed(second), true},
		"no form, in another order":  {mixed(first), mixed(upload("two", "file", "\xff\r\n--", "a", "1")), false},
		"a charset":                  {latin(first), latin(second), true},
		"another charset":            {first, latin(second), false},
		"another content":            {first, upload("two", "a", "1", "file", "\xfe\r\n--"), false},
		"another file name":          {first, replacing(second, `"file"`, `"file"; filename="x"`), false},
		"an epilogue":                {first, replacing(second, "two--\r\n", "two--\r\nmore"), false},
		"a preamble":                 {first, post(second.Header("content-type")[0], "more\r\n"+second.Body), false},
		"cut off":                    {first, replacing(second, "--two--\r\n", ""), false},
		"repeats in another order":   {upload("one", "a", "1", "a", "2"), upload("two", "a", "2", "a", "1"), false},
		"a boundary after a lone LF": {upload("one", "a", "1\n--one\n2"), upload("two", "a", "1\n--one\n2"), false},
	} {
		if got := samePost(c.a, c.b); got != c.same {
			t.Errorf("%s: same is %t", name, got)
		}
	}
}

func TestGzippedBodiesAreTheSameWheneverTheyWereCompressed(t *testing.T) {
	t.Parallel()
	gzipped := func(body string, at int64, encoding string) fingerprint.HTTP {
		var out strings.Builder
		w := gzip.NewWriter(&out)
		w.ModTime = time.Unix(at, 0)
		_, err := io.WriteString(w, body)
		must(t, errors.Join(err, w.Close()))
		return post(jsonType, out.String(), "content-encoding", encoding)
	}
	if !samePost(gzipped("[1]", 1, "gzip"), gzipped("[1]", 2e9, "gzip")) {
		t.Error("the time of compression makes another request")
	}
	if samePost(gzipped("[1]", 1, "gzip"), gzipped("[2]", 1, "gzip")) {
		t.Error("another content is the same request")
	}
	if samePost(gzipped("[1]", 1, "identity"), gzipped("[1]", 2, "identity")) {
		t.Error("a gzip file that is itself the content may change")
	}
}

func TestOnlyIgnoredFieldsOfABodyMayDiffer(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		kind, ignore, a, b string
		same               bool
	}{
		{jsonType, "try", `{"n":1,"try":1}`, `{"try":{"x":[2]},"n":1}`, true},
		{jsonType, "try", `{"n":1,"try":1}`, `{"n":1}`, true},
		{jsonType, "try", `{"n":1,"try":1}`, `{"n":2,"try":1}`, false},
		{jsonType, "try", `{"m":{"try":1}}`, `{"m":{"try":2}}`, false},
		{jsonType, "try", `{"try2":1}`, `{"try2":2}`, false},
		{jsonType, "m.try", `{"m":[{"try":1}]}`, `{"m":[{"try":2}]}`, true},
		{jsonType, "m.try", `{"m":[{"try":1}]}`, `{"m":[{},{}]}`, false},
		{jsonType, "m.try", `{"m":1}`, `{"m":2}`, false},
		{jsonType, "@odata.etag", `{"@odata.etag":1}`, `{"@odata.etag":2}`, true},
		{jsonType, "try", `{"try":1`, `{"try":2`, false},
		{"text/plain", "try", `{"n":1,"try":1}`, `{"n":1,"try":2}`, true},
		{formType, "try", `{"n":1,"try":1}`, `{"n":1,"try":2}`, true},
		{formType, "try", `n=1&try=1&try[at]=5`, `try=2&n=1`, true},
		{formType, "try", `try2=1`, `try2=2`, false},
		{formType, "m.try", `m[try]=1&m[][try]=1`, `m.try=2`, true},
		{formType, "m[try]", `m[try]=1&m[n]=1`, `m[try]=2&m[n]=1`, true},
		{formType, "m.try", `m[n]=1`, `m[n]=2`, false},
		{formType, "m.try", `m[0][try]=1&m[10].try=1`, `m[0][try]=2&m[10].try=2`, true},
		{formType, "m.try", `m[0][n]=1`, `m[1][n]=1`, false},
		{formType, "m.try", `m[k][try]=1`, `m[k][try]=2`, false},
		{formType, "m.0.try", `m[0][try]=1`, `m[0][try]=2`, true},
		{formType, "m.0.try", `m[1][try]=1`, `m[1][try]=2`, false},
		{formType, "resend", `name=J%F6rg`, `name=J%F6rg&resend=true`, true},
		{"image/png", "*", `a`, ``, true},
	} {
		a, b, step := post(c.kind, c.a), post(c.kind, c.b), &pb.Agreement{IgnoreFields: []string{c.ignore}}
		if got := samePost(a, b, c.ignore); got != c.same {
			t.Errorf("ignoring %s, %q and %q: same is %t", c.ignore, c.a, c.b, got)
		}
		if bytes.Equal(a.Digest(step).Whole, b.Digest(step).Whole) {
			t.Errorf("ignoring %s, %q and %q have one whole digest", c.ignore, c.a, c.b)
		}
	}
	if !samePost(upload("one", "n", "1", "try", "1"), upload("two", "n", "1", "try", "2"), "try") {
		t.Error("an upload's field is not ignored")
	}
	elsewhere := post(jsonType, "{}")
	if elsewhere.Target += "?to=b"; samePost(post(jsonType, "{}"), elsewhere, "*") {
		t.Error(`"*" leaves out the query`)
	}
}

func TestFieldIsReadOrRefusedWithItsCause(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		request     fingerprint.HTTP
		want, cause string
	}{
		{post(jsonType, `{"id":0,"x":[{"e":{"id":1}}],"e":{"s":"}\"","id":"e\u002d1"}}`), "e-1", ""},
		{post("", `{"e":{"id":12345678901234567890}}`), "12345678901234567890", ""},
		{post(formType, `{"e.id":"k"}`), "k", ""},
		{post(jsonType, "\ufeff"+`{"e":{"id":"k","a":1,"a":"\ud800"}}`), "k", ""},
		{post(jsonType, `{"x":`+strings.Repeat("[", 999)+strings.Repeat("]", 999)+`,"e":{"id":"k"}}`), "k", ""},
		{post(formType, `a=1&a=2&e%5Bid%5D=k+1`), "k 1", ""},
		{upload("one", "a", "1", "e.id", "k"), "k", ""},
		{post(jsonType, ``), "", ""},
		{post(jsonType, `{"e":null}`), "", ""},
		{post(jsonType, `{"e":{"id":null,"ID":"k"}}`), "", ""},
		{post(formType, `id=k`), "", ""},
		{post(jsonType, `{"e":{"id":"a","\u0069d":"b"}}`), "", "more than once"},
		{post(jsonType, `{"e":{"id":"a"},"e":{}}`), "", "more than once"},
		{post(jsonType, `{"e":{"id":"a"},"e.id":"b"}`), "", "more than once"},
		{post(formType, `e.id=a&e[id]=b`), "", "more than once"},
		{post(jsonType, `{"e":{"id":true}}`), "", "neither a string nor a number"},
		{post(jsonType, `{"e":{"id":["a"]}}`), "", "neither a string nor a number"},
		{post(jsonType, `{"e":[{"id":"a"}]}`), "", "no JSON object"},
		{post(jsonType, `{"e":{"id":"\ud800"}}`), "", "surrogate"},
		{post(jsonType, `{"e":{"id":"a"}`), "", "valid JSON at byte 15"},
		{post(jsonType, `{"e":{"id":"a"}}`, "content-encoding", "gzip"), "", "Content-Encoding"},
		{post(formType, `e.id=a&b=%`), "", "hex digits"},
		{post(formType, `e.id=a;e.id=b`), "", "semicolon"},
		{post(formType, `e.id=a`+strings.Repeat("&b=1", 10_000)), "", "over 10000 fields"},
		{replacing(upload("one", "e.id", "k"), "--one--", ""), "", "boundary"},
	} {
		got, err := c.request.Field("e.id")
		if got != c.want || (err == nil) != (c.cause == "") || !strings.Contains(fmt.Sprint(err), c.cause) {
			t.Errorf("%.60q: got %q, %v, want %q, %q", c.request.Body, got, err, c.want, c.cause)
		}
	}
}

func TestPastItsLimitsABodyIsComparedByItsBytes(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		limit int
		build func(n int) fingerprint.HTTP
	}{
		"arrays": {64, func(n int) fingerprint.HTTP { return post(jsonType, strings.Repeat("[", n)+strings.Repeat("]", n)) }},
		"objects": {64, func(n int) fingerprint.HTTP {
			return post(jsonType, strings.Repeat(`{"a":`, n)+"1"+strings.Repeat("}", n))
		}},
		"JSON":   {4 << 20, func(n int) fingerprint.HTTP { return post(jsonType, strings.Repeat("1", n)) }},
		"form":   {4 << 20, func(n int) fingerprint.HTTP { return post(formType, strings.Repeat("a", n)) }},
		"fields": {10_000, func(n int) fingerprint.HTTP { return post(formType, strings.Repeat("a=1&", n)) }},
		"parts":  {10_000, func(n int) fingerprint.HTTP { return upload("one", strings.Fields(strings.Repeat("a 1 ", n))...) }},
	} {
		if c.build(c.limit).Digest(nil).Canonical == nil || c.build(c.limit+1).Digest(nil).Canonical != nil {
			t.Errorf("%s: the limit is not %d", name, c.limit)
		}
	}
}

// Not parallel, because it counts the whole process's allocations.
func TestCanonicalFormsTakeMemoryInProportion(t *testing.T) {
	const size = 1 << 20
	var members strings.Builder
	for i := 0; members.Len() < size; i++ {
		fmt.Fprintf(&members, `"%X":0,`, i)
	}
	for name, r := range map[string]fingerprint.HTTP{
		"numbers":   post(jsonType, "["+strings.Repeat("0,", size/2)+"0]"),
		"escapes":   post(jsonType, "["+strings.Repeat(`"\n",`, size/5)+"0]"),
		"objects":   post(jsonType, "["+strings.Repeat(`{"B":0,"A":0},`, size/14)+"0]"),
		"members":   post(jsonType, "{"+members.String()+`"":0}`),
		"depth":     post(jsonType, strings.Repeat(`{"b":0,"a":`, 64)+strings.Repeat("1", size)+strings.Repeat("}", 64)),
		"brackets":  post(formType, strings.Repeat("[a]", size/3)),
		"fields":    post(formType, strings.Repeat("a&", size/2)),
		"delimiter": post("multipart/mixed; boundary=a", strings.Repeat("--a", size/3)),
		"file":      upload("one", "file", strings.Repeat("x", size)),
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		r.Digest(nil)
		runtime.ReadMemStats(&after)
		if copies := (after.TotalAlloc - before.TotalAlloc) / size; copies > 50 {
			t.Errorf("%s: took %d times the body's size", name, copies)
		}
	}
}
