package fingerprint_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"mime/multipart"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

// These tests take the standard library's word on what a body means.

var (
	names = []string{"a", "b", "ab", "é", "😀", `"`, "a=b&c"}
	texts = append([]string{"", " ", "1", "null", `\`, "\n", `","`, "+", "%41", "\r\n--"}, names...)
)

func pick[T any](r *rand.Rand, values ...T) T { return values[r.IntN(len(values))] }

func shuffled[T any](r *rand.Rand, values []T) []T {
	r.Shuffle(len(values), func(i, j int) { values[i], values[j] = values[j], values[i] })
	return values
}

// wantOneDigestForEachMeaning spells many small bodies twice. Being small, they often differ in one value only.
func wantOneDigestForEachMeaning[T any](t *testing.T, invent func(*rand.Rand) T, spell func(*rand.Rand, T) fingerprint.HTTP) {
	t.Parallel()
	r, meanings, respelt := rand.New(rand.NewPCG(6, 6)), map[string]T{}, 0
	const count = 3000
	for range count {
		meaning := invent(r)
		a, b := spell(r, meaning), spell(r, meaning)
		if !samePost(a, b) {
			t.Fatalf("%q is not taken for %q", a.Body, b.Body)
		}
		digest := string(a.Digest(nil).Canonical)
		if other, seen := meanings[digest]; seen && !reflect.DeepEqual(other, meaning) {
			t.Fatalf("%#v and %#v have one digest", other, meaning)
		}
		if meanings[digest] = meaning; a.Body != b.Body {
			respelt++
		}
	}
	if len(meanings) < count/4 || respelt < count/2 {
		t.Errorf("only %d bodies were distinct, and %d spelt in two ways", len(meanings), respelt)
	}
}

func inventJSON(r *rand.Rand, depth int) any {
	switch kind := r.IntN(2 + 2*depth); kind {
	case 0, 2:
		object := map[string]any{}
		for range r.IntN(4) {
			object[pick(r, names...)] = inventJSON(r, depth+1)
		}
		return object
	case 1:
		array := []any{}
		for range r.IntN(4) {
			array = append(array, inventJSON(r, depth+1))
		}
		return array
	}
	return pick[any](r, nil, true, pick(r, texts...), pick[json.Number](r, "1", "1.0", "11", "1e0", "-0", "0"))
}

func spellJSON(r *rand.Rand, value any) string {
	var items []string
	text := fmt.Sprint(value)
	switch value := value.(type) {
	case nil:
		text = "null"
	case string:
		quoted, _ := json.Marshal(value)
		for _, unit := range utf16.Encode([]rune(value)) {
			items = append(items, fmt.Sprintf(pick(r, `\u%04x`, `\u%04X`), unit))
		}
		text = pick(r, string(quoted), `"`+strings.Join(items, "")+`"`)
	case []any:
		for _, item := range value {
			items = append(items, spellJSON(r, item))
		}
		text = "[" + strings.Join(items, ",") + "]"
	case map[string]any:
		for _, name := range shuffled(r, slices.Sorted(maps.Keys(value))) {
			items = append(items, spellJSON(r, name)+":"+spellJSON(r, value[name]))
		}
		text = "{" + strings.Join(items, ",") + "}"
	}
	return pick(r, "", " ", "\r\n") + text + pick(r, "", "\t")
}

func inventForm(r *rand.Rand) url.Values {
	form := url.Values{}
	for range 1 + r.IntN(5) {
		form.Add(pick(r, names...), pick(r, texts...))
	}
	return form
}

// interleave gives a form's fields in any order that keeps each name's own.
func interleave(r *rand.Rand, form url.Values, field func(name, value string)) {
	var order []string
	for _, name := range slices.Sorted(maps.Keys(form)) {
		order = append(order, slices.Repeat([]string{name}, len(form[name]))...)
	}
	next := map[string]int{}
	for _, name := range shuffled(r, order) {
		field(name, form[name][next[name]])
		next[name]++
	}
}

func TestJSONHasOneDigestForEachMeaning(t *testing.T) {
	wantOneDigestForEachMeaning(t, func(r *rand.Rand) any { return inventJSON(r, 0) },
		func(r *rand.Rand, value any) fingerprint.HTTP { return post(jsonType, spellJSON(r, value)) })
}

func TestFormHasOneDigestForEachMeaning(t *testing.T) {
	wantOneDigestForEachMeaning(t, inventForm, func(r *rand.Rand, form url.Values) fingerprint.HTTP {
		var pairs []string
		escape := func(text string) string { return strings.ReplaceAll(url.QueryEscape(text), "+", pick(r, "+", "%20")) }
		interleave(r, form, func(name, value string) { pairs = append(pairs, escape(name)+"="+escape(value)) })
		return post(formType, strings.Join(pairs, "&")+pick(r, "", "&"))
	})
}

func TestUploadHasOneDigestForEachMeaning(t *testing.T) {
	wantOneDigestForEachMeaning(t, inventForm, func(r *rand.Rand, form url.Values) fingerprint.HTTP {
		var body bytes.Buffer
		w := multipart.NewWriter(&body)
		must(t, w.SetBoundary(fmt.Sprintf("%016x", r.Uint64())))
		interleave(r, form, func(name, value string) { must(t, w.WriteField(name, value)) })
		must(t, w.Close())
		return post(w.FormDataContentType(), body.String())
	})
}

// fuzzPairs checks that two bodies that are taken for the same are read alike, and that so is their field a.
func fuzzPairs[T any](f *testing.F, contentType string, read func(body string) (meaning T, a string, err error), seeds ...string) {
	for _, a := range seeds {
		for _, b := range seeds {
			f.Add(a, b)
		}
	}
	f.Fuzz(func(t *testing.T, a, b string) {
		first, second := post(contentType, a), post(contentType, b)
		meaning, field, err := read(a)
		if got, _ := first.Field("a"); got != "" && err == nil && field != "" && got != field {
			t.Errorf("the field of %q is %q, not %q", a, field, got)
		}
		if !samePost(first, second) {
			return
		}
		if other, _, otherErr := read(b); (err == nil) != (otherErr == nil) || err == nil && !reflect.DeepEqual(meaning, other) {
			t.Errorf("%q is taken for %q", a, b)
		}
		if !samePost(first, second, "a", "b.c") {
			t.Errorf("ignoring fields tells %q from %q", a, b)
		}
	})
}

func FuzzSameJSONMeansTheSame(f *testing.F) {
	fuzzPairs(f, jsonType, func(body string) (meaning any, a string, err error) {
		decoder := json.NewDecoder(strings.NewReader(body))
		decoder.UseNumber()
		err = decoder.Decode(&meaning)
		if object, _ := meaning.(map[string]any); object["a"] != nil && !strings.Contains(fmt.Sprint(object["a"]), "\ufffd") {
			a = fmt.Sprint(object["a"])
		}
		return meaning, a, err
	}, `{"a":"x\n","b":[{"c":-1.5e3},null]}`, ` {"b": [{"c": -1.5e3}, null], "\u0061": "x\u000a"}`, `{"a":1,"a":"\ud83d\ude00\ud800"}`)
}

func FuzzSameFormMeansTheSame(f *testing.F) {
	fuzzPairs(f, formType, func(body string) (url.Values, string, error) {
		form, err := url.ParseQuery(body)
		if strings.HasPrefix(strings.TrimLeft(body, " \t\r\n\ufeff"), "{") {
			return form, "", err
		}
		return form, form.Get("a"), err
	}, "a=1+2&b[c]=&d", "d&b%5Bc%5D=&a=1%202&", "a=1&a[]=%ff;")
}

func FuzzSameUploadMeansTheSame(f *testing.F) {
	fuzzPairs(f, "multipart/form-data; boundary=x", func(body string) (url.Values, string, error) {
		form, reader := url.Values{}, multipart.NewReader(strings.NewReader(body), "x")
		for {
			part, err := reader.NextRawPart()
			if err == io.EOF { //nolint:errorlint // A wrapped one means that the body was cut off.
				return form, "", nil
			} else if err != nil {
				return nil, "", err
			}
			value, err := io.ReadAll(part)
			if err != nil {
				return nil, "", err
			}
			form.Add(part.FormName(), fmt.Sprint(part.Header, string(value)))
		}
	}, upload("x", "a", "1", "b", "\r\n").Body, upload("x", "b", "\r\n", "a", "1").Body, "pre\r\n--x\r\n\r\n--x--post")
}
